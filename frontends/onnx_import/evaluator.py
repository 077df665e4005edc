"""Runs one node on the onnx package's reference evaluator, and is the process that does so."""

import functools
import os
import pickle
import queue
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import reference

from ...errors import CompileError, Error, InputError
from ...scheduler.ir.program import Array
from .reading import parse_model


@functools.lru_cache(64)
def evaluator_of(operator: str, model: bytes) -> Any:
    name = f"the {operator} node"
    parsed = parse_model(model, name)
    try:
        return reference.ReferenceEvaluator(parsed)
    except Exception as error:  # It raises many kinds for a node that it does not know.
        raise CompileError(f"the installed onnx package cannot run {name}: {error}") from error


def evaluate(operator: str, model: bytes, arrays: Sequence[Array]) -> Any:
    evaluator = evaluator_of(operator, model)
    try:
        with np.errstate(all="ignore"):
            return evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))
    except Exception as error:  # The evaluator raises whatever NumPy does.
        raise InputError(f"{operator} cannot take these inputs: {error}") from error


def serve(greeting: bytes) -> None:
    """Answer each request on standard input, and exit as soon as that closes."""
    # They are moved, so that nothing else that is printed or read gets in the way.
    source, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "r+b") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(source))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    replies.write(greeting)
    while True:
        replies.flush()
        pickle.dump(_reply(*requests.get()), replies, pickle.HIGHEST_PROTOCOL)


def _reply(operator: str, model: bytes, arrays: Sequence[Array]) -> Any:
    try:
        return evaluate(operator, model, arrays)
    except Error as error:
        return error

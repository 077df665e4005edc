"""What is behind a session: a module, and under `install` the real onnxruntime in reserve."""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import timelane as tl

from .background import BackgroundLoad
from .binding import is_ort_value
from .errors import Fail, InvalidArgument
from .options import RunOptions, check_options
from .outline import read_outline

log = logging.getLogger("timelane.onnxruntime")

TERMINATE_POLL = 0.01
"""Seconds between looks at `RunOptions.terminate`, which the real one gives no notice of."""


def title_of(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else "a model in bytes"


class Runner:
    """Runs a model on Timelane alone."""

    only_native = False
    terminated: type[Exception] = Fail
    has_moved = False
    """Whether a real session takes every run."""

    def __init__(self, source: str | bytes, options: Any, settings: dict[str, Any]) -> None:
        check_options(options)
        self.outline = read_outline(source)
        self._output_names = [each.name for each in self.outline.outputs]
        self._module: tl.Module | None = None
        self._squeezed: list[str] = []
        """The outputs in which the module leaves axes that a `Squeeze` drops if their size is 1."""
        self.load = BackgroundLoad(source, settings, self.only_native)

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any) -> list[Any]:
        if (module := self._module) is None:
            module = self.load.module()
            self._squeezed = json.loads(module.metadata.get("timelane.squeezed", "[]"))
            self._module = module
        inputs = {name: x.numpy() if is_ort_value(x) else x for name, x in feed.items()}
        if unknown := [name for name in names or () if name not in module.outputs]:
            raise InvalidArgument(f"there is no output {unknown[0]!r}, only {self._output_names}")
        try:
            if options is None:
                outputs = module(inputs, named=True)
            else:
                outputs = self._run_until_terminated(module, inputs, options)
        except tl.InputError as error:
            raise InvalidArgument(*error.args) from None
        return [
            outputs[name].squeeze() if name in self._squeezed else outputs[name]
            for name in names or self._output_names
        ]

    def _run_until_terminated(self, module: tl.Module, inputs: Any, options: Any) -> Any:
        with module.submit(inputs) as pending:
            while not options.terminate:
                with contextlib.suppress(TimeoutError):
                    result = pending.result(TERMINATE_POLL)
                    return result if len(module.outputs) > 1 else {self._output_names[0]: result}
        raise self.terminated("Exiting due to terminate flag being set to true.")


class RunnerWithReserve(Runner):
    """Hands what Timelane refuses to a real session, which it makes only then.

    So a bad input also gets the real one's own error, which is what a library catches.
    """

    only_native = True

    def __init__(self, source: str | bytes, options: Any, settings: dict[str, Any], real: Any):
        """`real` is a `RealRuntime`."""
        super().__init__(source, options, settings)
        self.terminated = real.fail
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._options, self._real = options, real
        self._lock = threading.Lock()
        self._reserve: Any = None

    def reserve(self, reason: object) -> Any:
        with self._lock:
            if self._reserve is None:
                log.warning("%s uses onnxruntime: %s", title_of(self._source), reason)
                self._reserve = self._real.session(self._source, self._options)
            return self._reserve

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any) -> list[Any]:
        is_real = options is not None and not isinstance(options, RunOptions)
        reason: object = "its run options may hold an adapter, which replaces initializers"
        if not self.has_moved and not (is_real and self.outline.overridable):
            try:
                return super().run(names, feed, options)
            except (tl.CompileError, tl.InputError, tl.OutOfMemory) as error:
                reason = str(error)
                self.has_moved |= self._module is None
        results: list[Any] = self.reserve(reason).run(names, feed, options if is_real else None)
        return results

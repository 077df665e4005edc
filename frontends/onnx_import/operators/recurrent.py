"""RNN, GRU and LSTM, each a scan over time with the inputs' share of the gates computed first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...numpy_api.arranging import full
from ...numpy_api.control import scan
from ..node import Node, count_up, operator, padded
from .elementwise import sigmoid, softplus

ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1,)),
}
"""Each with the defaults of the alpha and the beta that it takes."""


@dataclass(frozen=True)
class _Direction:
    number: int
    recurrence: Any
    bias: Any
    """What could not be added to the inputs' share of the gates beforehand."""
    activations: Sequence[Callable[[Any], Any]]


def _activations(node: Node, names: Sequence[str], each: int) -> list[Callable[[Any], Any]]:
    given = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    limit = node.get("clip")

    def prepared(position: int, name: str) -> Callable[[Any], Any]:
        function, defaults = ACTIVATIONS[name.lower()]
        parameters = list(map(next, given, defaults))
        if limit is None or position % each == 2:  # An LSTM's third one reads its cell, unclipped.
            return lambda x: function(x, *parameters)
        return lambda x: function(np.clip(x, -limit, limit), *parameters)

    return [prepared(*pair) for pair in enumerate(names)]


def _recur(
    node: Node,
    defaults: list[str],
    cell: Callable[..., list[Any]],
    inputs: Sequence[Any],
    initial: Sequence[Any],
) -> list[Any]:
    """`cell` takes a direction, the inputs' share of the gates and the state. It gives the next."""
    x, weight, recurrence, bias, lengths = inputs
    if any(each is not None and each.ndim != 3 for each in (x, weight, recurrence, *initial)):
        raise ValueError("its input, weights and first state must each have 3 axes")
    if isinstance(recurrence.shape[-1], int):
        node.expect("hidden_size", recurrence.shape[-1])
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[node["direction"]]
    functions = _activations(node, node.get("activations") or defaults * len(ways), len(defaults))
    batch_first, dtype = node.get("layout"), x.dtype
    x = np.swapaxes(x, 0, 1) if batch_first else x
    zeros = full((len(ways), x.shape[1], recurrence.shape[-1]), 0, x.dtype)
    starts = [
        zeros if each is None else (np.swapaxes(each, 0, 1) if batch_first else each)
        for each in initial
    ]
    if bias is None:
        bias = full((len(ways), 2 * weight.shape[1]), 0, x.dtype)

    def run(number: int, way: int) -> list[Any]:
        input_bias, state_bias = np.split(bias[number], 2)
        own = functions[number * len(defaults) :][: len(defaults)]
        # A GRU may scale the last third of the state's bias by its reset gate.
        cut = 2 * recurrence.shape[-1] if node.get("linear_before_reset") else weight.shape[1]
        early_bias = np.concatenate([input_bias[:cut] + state_bias[:cut], input_bias[cut:]])
        direction = _Direction(number, recurrence[number].T, state_bias[cut:], own)

        def step(state: list[Any], row: tuple[Any, Any]) -> tuple[Any, Any]:
            following = cell(direction, row[0], *state)
            if lengths is None:
                return following, following[0]
            live = (row[1] < lengths)[:, None]
            kept = [np.where(live, new, old) for new, old in zip(following, state, strict=True)]
            return kept, np.where(live, following[0], 0)

        gates = x[::way] @ weight[number].T + early_bias
        state = [np.broadcast_to(start[number], zeros.shape[1:]) for start in starts]
        last, outputs = scan(step, state, (gates, count_up(x.shape[0])[::way]))
        if lengths is not None:
            last = [np.where(lengths[:, None] > 0, each, 0) for each in last]
        return [outputs[::way], *last]

    outputs, *states = zip(*(run(*each) for each in enumerate(ways)), strict=True)
    stacked = np.stack(outputs, 1)
    results = [stacked.transpose(2, 0, 1, 3) if batch_first else stacked]
    results += [np.stack(each, 1 if batch_first else 0) for each in states]
    return [result.astype(dtype) for result in results]


@operator("RNN")
def rnn(node: Node, *inputs: Any) -> Any:
    def cell(way: _Direction, gates: Any, hidden: Any) -> list[Any]:
        return [way.activations[0](gates + hidden @ way.recurrence)]

    *common, hidden = padded(inputs, 6)
    return _recur(node, ["Tanh"], cell, common, [hidden])


@operator("GRU")
def gru(node: Node, *inputs: Any) -> Any:
    def cell(way: _Direction, gates: Any, hidden: Any) -> list[Any]:
        gate, squash = way.activations
        cut = 2 * hidden.shape[-1]
        if node["linear_before_reset"]:
            recall = hidden @ way.recurrence
            update, reset = np.split(gate(gates[:, :cut] + recall[:, :cut]), 2, -1)
            recalled = reset * (recall[:, cut:] + way.bias)
        else:
            shares = gates[:, :cut] + hidden @ way.recurrence[:, :cut]
            update, reset = np.split(gate(shares), 2, -1)
            recalled = (reset * hidden) @ way.recurrence[:, cut:]
        return [(1 - update) * squash(gates[:, cut:] + recalled) + update * hidden]

    *common, hidden = padded(inputs, 6)
    return _recur(node, ["Sigmoid", "Tanh"], cell, common, [hidden])


@operator("LSTM")
def lstm(node: Node, *inputs: Any) -> Any:
    *common, hidden, memory, peepholes = padded(inputs, 8)

    def cell(way: _Direction, gates: Any, hidden: Any, memory: Any) -> list[Any]:
        gate, squash, emit = way.activations
        shares = np.split(gates + hidden @ way.recurrence, 4, -1)

        def opening(number: int, seen: Any) -> Any:
            if peepholes is None:
                return gate(shares[number])
            return gate(shares[number] + np.split(peepholes[way.number], 3)[number] * seen)

        taken = opening(0, memory)
        kept = 1 - taken if node["input_forget"] else opening(2, memory)
        memory = kept * memory + taken * squash(shares[3])
        return [opening(1, memory) * emit(memory), memory]

    return _recur(node, ["Sigmoid", "Tanh", "Tanh"], cell, common, [hidden, memory])

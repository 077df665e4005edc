"""PyTorch's recurrent layers as ONNX's. Its own export unrolls them, which fixes their length."""

from collections.abc import Sequence
from typing import Any

from ...support.internals.torch_export import torch

_LAYERS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {}),
}
"""The operator, the place that PyTorch gives each of its gates, and its attributes."""


def is_plain_layer(name: str, args: Sequence[Any]) -> bool:
    """Whether a call is of one that is not packed, does not project, and drops nothing."""
    if name not in _LAYERS or len(args) != 9 or not isinstance(args[3], bool):
        return False
    _, _, weights, has_biases, layers, dropout, training, both_ways, _ = args
    projects = len(weights) != layers * (1 + both_ways) * (4 if has_biases else 2)
    return not projects and not (training and dropout)


def recurrent_layers(name: str, args: Sequence[Any]) -> tuple[Any, ...]:
    x, initial, weights, has_biases, layers, _, _, both_ways, batch_first = args
    operator, gates, attributes = _LAYERS[name]
    starts = list(initial) if name == "lstm" else [initial]
    ways, size, count = 1 + both_ways, starts[0].shape[-1], 4 if has_biases else 2
    attributes = attributes | {
        "hidden_size": size,
        "direction": "bidirectional" if both_ways else "forward",
    }
    if name == "rnn_relu":
        attributes["activations"] = ["Relu"] * ways

    def stacked(layer: int, kind: int) -> Any:
        own = [weights[(layer * ways + way) * count + kind] for way in range(ways)]
        return torch.stack([torch.cat([w[n * size :][:size] for n in gates]) for w in own])

    x, ends = x.transpose(0, 1) if batch_first else x, []
    steps, batch, _ = x.shape
    for layer in range(layers):
        bias = torch.cat([stacked(layer, 2), stacked(layer, 3)], 1) if has_biases else None
        own_starts = [start[layer * ways :][:ways] for start in starts]
        outputs, *last = torch.onnx.ops.symbolic_multi_out(
            operator,
            [x, stacked(layer, 0), stacked(layer, 1), bias, None, *own_starts],
            attributes,
            dtypes=[x.dtype] * (1 + len(starts)),
            shapes=[(steps, ways, batch, size), *[(ways, batch, size)] * len(starts)],
        )
        x = outputs.transpose(1, 2).reshape(steps, batch, ways * size)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))

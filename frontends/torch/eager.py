"""Runs a model in PyTorch, and leaves the user's module and random state as they were."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.program import Array
from ...support.internals.torch_export import DispatchMode, pytree, torch
from ...support.progress import report
from .exporting import torch_lock

Calls = Sequence[Sequence[Array]]
"""The inputs, or the outputs, of successive calls of one copy of a model."""

FAST_FORWARD = 1_000_003
"""How many calls a counter is moved on by, to see whether the result depends on it."""


def private_copy(module: Any) -> Any:
    """A deep copy, which shares only the attributes that cannot be copied, such as a lock."""
    parts = list(module.modules())
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    for tensor in (x for part in parts for x in (*vars(part).values(), *part.buffers(False))):
        if isinstance(tensor, torch.Tensor) and not tensor.is_leaf:
            memo[id(tensor)] = tensor.detach().clone()
    for part in parts:
        attributes = vars(memo[id(part)])
        for name, value in vars(part).items():
            try:
                attributes[name] = copy.deepcopy(value, memo)
            except Exception:  # An object may refuse with any error.
                attributes[name] = memo[id(value)] = value
    return memo[id(module)]


def as_module(exported: Any) -> Any:
    """A module that runs an export's graph on its inputs, in order and not nested."""
    graph, specs = exported.graph_module, exported.graph_signature
    stored = exported.state_dict | exported.constants
    targets = [spec.target for spec in specs.input_specs if spec.target in stored]
    are_numbers = [
        isinstance(node.meta.get("val"), torch.SymInt)
        for node in exported.graph.find_nodes(op="placeholder")
    ]

    class Exported(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            weights = (torch.nn.Parameter(stored[name].detach(), False) for name in targets)
            self.weights = torch.nn.ParameterList(weights)

        def forward(self, *inputs: Any) -> list[Any]:
            weights, given = dict(zip(targets, self.weights, strict=True)), iter(inputs)
            arguments = []
            for spec, is_number in zip(specs.input_specs, are_numbers, strict=True):
                if spec.target in weights:
                    arguments.append(weights[spec.target])
                elif hasattr(spec.arg, "value"):
                    arguments.append(spec.arg.value)
                else:
                    arguments.append(int(next(given)) if is_number else next(given))
            results = list(zip(specs.output_specs, graph(*arguments), strict=True))
            outputs = [x for spec, x in results if spec.kind.name == "USER_OUTPUT"]
            outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
            for spec, value in results:
                if spec.target in weights:
                    weights[spec.target].copy_(value)
            return outputs  # type: ignore[no-any-return]

    return Exported()


class _Repeatable(DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.topk.default:
            return _stable_top(*args, **kwargs or {})
        # Only around such an operator, as the state is shared with the user's other threads.
        draws = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        with torch.random.fork_rng(devices=[], enabled=draws):
            return operator(*args, **kwargs or {})


def _stable_top(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """PyTorch leaves the order of ties open. In ONNX the first of them wins."""
    ranked = torch.sort(x, dim=dim, descending=largest, stable=True)
    return tuple(each.narrow(dim, 0, k) if x.ndim else each for each in ranked)


class _NoFastPath(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Under any such mode, as in an export, a transformer layer does not zero its padding."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **kwargs or {})


def run_eagerly(own: Any, calls: Calls) -> Calls | None:
    """`own` is a private copy. None if it rejects the inputs."""
    results, numbers = [], []
    for inputs in calls:
        report("checking the model")
        try:
            with _plainly(), torch.no_grad(), _NoFastPath(), _Repeatable():
                returned = own(*(torch.from_numpy(np.array(each)) for each in inputs))
            results.append([_array(x) for x in pytree.tree_leaves(returned) if x is not None])
        except Exception:  # The model's own code runs here, and may raise anything.
            return None
        numbers.append(_numbers(own))
        if len(numbers) == 2:
            _fast_forward(*numbers)
    return results


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """The user did not choose these inputs, so they get no warnings and no compiled code."""
    with (
        torch_lock,
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _array(result: Any) -> Array:
    return np.array(result.numpy(force=True) if isinstance(result, torch.Tensor) else result)


def _numbers(module: Any) -> dict[tuple[Any, str], int | float]:
    attributes = ((part, *item) for part in module.modules() for item in vars(part).items())
    return {(part, name): x for part, name, x in attributes if type(x) in (int, float)}


def _fast_forward(
    before: dict[tuple[Any, str], int | float], after: dict[tuple[Any, str], int | float]
) -> None:
    for (part, name), number in after.items():
        if step := number - before.get((part, name), number):
            setattr(part, name, number + step * FAST_FORWARD)

"""Joins the paths through a model into one program, which takes the first whose guards hold."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Symbol
from ...scheduler.ir.program import Array, Program
from ..capture.builder import current, name_size, require
from ..capture.shaping import conform
from ..capture.spec import Spec
from ..capture.tracer import Tracer, as_dim, as_size
from ..numpy_api.control import cond
from ..numpy_api.state import State
from ..onnx_import.importer import capture_model, run_model
from ..onnx_import.node import checked
from ..onnx_import.reading import read_tensor
from .guards import Guard, Sizes, all_hold, evaluated
from .paths import Path


def assemble(specs: Mapping[str, Spec], paths: Sequence[Path], probes: Sequence[Sizes]) -> Program:
    """`probes` are sizes that the model takes."""
    return capture_model(specs, _Assembly(specs, paths, probes).run)


class _Assembly:
    def __init__(
        self, specs: Mapping[str, Spec], paths: Sequence[Path], probes: Sequence[Sizes]
    ) -> None:
        self._specs, self._paths = specs, paths
        self._shapes = _common_shapes(paths, probes)
        initial = {name: array for path in paths for name, array in path.state.items()}
        self._state = {name: State(array) for name, array in initial.items()}
        self._weights: dict[object, Array] = {}
        self._sizes: dict[Symbol, Dim] = {}

    def run(self, *arguments: Any) -> Mapping[str, Any]:
        current().location = "PyTorch's export"
        labels = self._paths[0].example
        for (name, spec), argument in zip(self._specs.items(), arguments, strict=True):
            pairs = zip(spec.shape, argument.value.shape, strict=True)
            self._sizes |= {Symbol(label): size for label, size in pairs if label in labels}
            if name in labels and Symbol(name) not in self._sizes:
                self._sizes[Symbol(name)] = as_dim(argument)
        main, *others = self._paths
        elsewhere = dims.total(self._all_hold(path.guards) for path in others)
        for guard in main.guards:
            self._require(guard, elsewhere)
        return dict(zip(main.outputs, self._choose(self._paths, arguments), strict=True))

    def _require(self, guard: Guard, excused: Dim) -> None:
        problem: list[str | Dim] = [f"it holds only where {guard.text}, but "]
        for symbol in sorted(dims.symbols(guard.holds)):
            problem += [f"{symbol.name} is ", self._sizes[symbol], " and "]
        problem[-1] = ". Compile the model for these sizes"
        require(dims.substitute(guard.holds, self._sizes) + excused - 1, ">=", *problem)

    def _all_hold(self, guards: Sequence[Guard]) -> Dim:
        holds: Dim = 1
        for guard in guards:
            holds = name_size(dims.minimum(holds, dims.substitute(guard.holds, self._sizes)))
        return holds

    def _choose(self, paths: Sequence[Path], arguments: Sequence[Any]) -> list[Any]:
        if len(paths) == 1:
            return self._follow(paths[0], arguments)
        taken = as_size(self._all_hold(paths[0].guards)) > 0
        first = partial(self._follow, paths[0], arguments)
        return list(cond(taken, first, partial(self._choose, paths[1:], arguments)))

    def _follow(self, path: Path, arguments: Sequence[Any]) -> list[Any]:
        graph, state = path.model.graph, [self._state[name] for name in path.state]
        given = [*map(_with_sizes, arguments, path.fixed_sizes), *(each.get() for each in state)]
        values = {info.name: value for info, value in zip(graph.input, given, strict=True)}
        values |= {each.name: self._shared(read_tensor(each)) for each in graph.initializer}
        results = run_model(path.model, values, path.translations.lowerings)
        count = len(path.outputs) + len(path.writes)
        for holds in results[count:]:
            is_bad, problem = ~np.all(holds), "an assertion of the model fails"
            results[:count] = (checked(x, is_bad, problem) for x in results[:count])
        outputs = results[: len(path.outputs)]
        for name, value in zip(path.writes, results[len(outputs) : count], strict=True):
            self._state[name].set(value)
        if len(self._paths) == 1:
            return outputs
        return [
            _with_sizes(output, {at: dims.substitute(n, self._sizes) for at, n in shape.items()})
            for output, shape in zip(outputs, self._shapes, strict=True)
        ]

    def _shared(self, weight: Array) -> Array:
        """One array for all paths, so that it is packed and saved once."""
        key = weight.dtype, weight.shape, xxhash.xxh3_128_digest(weight.tobytes())
        return self._weights.setdefault(key, weight)


def _with_sizes(x: Any, sizes: Mapping[int, Dim]) -> Any:
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.value.shape)]
    return Tracer(conform(x.value, shape, "a tensor"))


def _common_shapes(paths: Sequence[Path], probes: Sequence[Sizes]) -> list[dict[int, Dim]]:
    """For each output, the sizes that one expression gives on every path, by their axes.

    A call can then be planned from its inputs alone, whichever path it takes.
    """

    def is_common(name: str, axis: int, size: Dim) -> bool:
        return all(
            (own := path.outputs[name][axis]) is not None and evaluated(own - size, probe) == 0
            for path in paths
            for probe in probes
            if all_hold(path.guards, probe)
        )

    return [
        {at: n for at, n in enumerate(shape) if n is not None and is_common(name, at, n)}
        for name, shape in paths[0].outputs.items()
    ]

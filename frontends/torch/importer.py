"""Turns a PyTorch model into a program that has been seen to give PyTorch's results."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import CompileError, InputError
from ...scheduler.ir.program import Array, Program
from ...support.internals.torch_export import example_of, expression_of, torch
from ..capture.functions import parameter_names
from ..capture.spec import Spec
from . import Loader
from .assembly import assemble
from .comparing import Comparison, Trial, make_trial
from .eager import as_module, private_copy, run_eagerly
from .exporting import export_module
from .guards import Sizes, all_hold, excluding
from .nodes import input_nodes, training_operator
from .paths import Path, convert, with_common_state
from .probes import example_sizes, sizes_beyond, special_sizes, usual_sizes

MAX_PATHS = 6
"""Each takes an export, and kernels of its own."""
FIRST_CALLS = 3
"""The first trial has several calls, to show what the model carries from one to the next."""


def from_module(module: Any, examples: Sequence[Any], load: Loader) -> Program:
    given = dict(zip(parameter_names(module.forward, len(examples)), examples, strict=True))
    arrays = {name: _array(x) for name, x in given.items() if not isinstance(x, Spec)}
    specs = {name: _labelled(name, arrays.get(name, x)) for name, x in given.items()}
    model = _Model(module, specs, arrays, type(module).__name__)
    is_training = any(part.training for part in module.modules())
    exported, sizes = model.first_export()
    first = model.trial(sizes, FIRST_CALLS)
    if is_training and (cause := training_operator(exported) or model.effect_of_training(first)):
        raise CompileError(
            f"{model.name} is in training mode, which changes what it does ({cause}): call .eval()"
        )
    paths, trials = model.explore(convert(exported, specs))
    return model.checked(paths, [first, *trials] if first else trials, load, may_export=True)


def from_exported(exported: Any, load: Loader) -> Program:
    if operator := training_operator(exported):
        raise CompileError(
            f"the model was exported in training mode, which changes what it does ({operator}): "
            "call .eval() before torch.export.export"
        )
    values = {node.name: node.meta["val"] for node in input_nodes(exported)}
    specs = {name: _spec_of(name, value) for name, value in values.items()}
    numbers = {n: np.array(example_of(x)) for n, x in values.items() if isinstance(x, torch.SymInt)}
    path = convert(exported, specs)
    model = _Model(as_module(exported), specs, numbers, "the exported program")
    shapes = {label: size for label, size in path.example.items() if label not in numbers}
    probes = dict.fromkeys(tuple(each.items()) for each in (shapes, *usual_sizes(shapes)))
    trials = [
        model.trial(sizes, _calls_to_compare(path))
        for sizes in ({**path.example, **dict(probe)} for probe in probes)
        if all_hold(path.guards, sizes)
    ]
    return model.checked([path], list(filter(None, trials)), load, may_export=False)


def _covers(paths: Sequence[Path], sizes: Sizes) -> bool:
    return any(all_hold(path.guards, sizes) for path in paths)


def _without(paths: Sequence[Path], probes: Sequence[Sizes]) -> list[Path]:
    """The paths, each with a guard against the sizes of 0 and 1 in the probes that it covers."""
    kept: list[Path] = []
    for path in paths:
        guards = list(path.guards)
        for sizes in probes:
            if all_hold(guards, sizes):
                guards.append(excluding(special_sizes(sizes)))
        if not kept or all_hold(guards, path.example):
            kept.append(replace(path, guards=guards))
    return kept


def _calls_to_compare(*paths: Path) -> int:
    return 2 if any(path.state for path in paths) else 1


def _array(example: Any) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        array = np.array(example.numpy(force=True) if hasattr(example, "detach") else example)
        if not isinstance(example, tuple | str) and array.dtype.kind in "biuf":
            return array
    raise InputError(
        "each argument needs a tl.Spec, or an example tensor of bools, integers, or float16, 32 or "
        f"64, but got {example!r}"
    )


def _labelled(name: str, example: Spec | Array) -> Spec:
    shape = [
        f"{name}.{axis}" if n is None or n == "" else n for axis, n in enumerate(example.shape)
    ]
    return Spec(shape, example.dtype)


def _spec_of(name: str, value: Any) -> Spec:
    if isinstance(value, torch.SymInt):
        return Spec((), np.int64)
    try:
        sizes = map(expression_of, value.shape)
        shape = [int(size) if size.is_Integer else str(size) for size in sizes]
        return Spec(shape, str(value.dtype).removeprefix("torch."))
    except (InputError, AttributeError) as error:
        raise CompileError(f"input {name!r} has an unsupported type: {error}") from None


class _Model:
    """The user's module, which is only ever copied, and its inputs."""

    def __init__(
        self, module: Any, specs: Mapping[str, Spec], examples: Mapping[str, Array], name: str
    ) -> None:
        self._module, self._specs, self._examples, self.name = module, specs, examples, name

    def trial(self, sizes: Sizes, calls: int) -> Trial | None:
        return make_trial(self._module, self._specs, self._examples, sizes, calls)

    def _export(self, sizes: Sizes, kind: Any) -> Any:
        """`kind` is the `torch.export.Dim` of the sizes that vary. One of 0 or 1 is fixed."""
        tensors, varying = [], []
        for name, spec in self._specs.items():
            shape = [sizes.get(size, size) for size in spec.shape]
            example = self._examples[name] if name in self._examples else np.ones(shape, spec.dtype)
            tensors.append(torch.from_numpy(example.copy()))
            varying.append({at: kind for at, n in enumerate(spec.shape) if sizes.get(n, 0) > 1})
        return export_module(private_copy(self._module), tensors, varying)

    def first_export(self) -> tuple[Any, Sizes]:
        problems = []
        for sizes in example_sizes(self._specs):
            try:
                return self._export(sizes, torch.export.Dim.DYNAMIC), sizes
            except CompileError as error:
                problems.append(error)
        raise problems[0]

    def explore(self, main: Path) -> tuple[list[Path], list[Trial]]:
        """Try other sizes, and export again at each that the module takes and no path covers."""
        paths, seen, exports = [main], [main.example], 1
        trials: list[Trial] = []
        probes = deque([*sizes_beyond(main, self._specs), *usual_sizes(main.example)])
        while probes:
            sizes = probes.popleft()
            is_covered = _covers(paths, sizes)
            if sizes in seen or not (is_covered or exports < MAX_PATHS):
                continue
            seen.append(sizes)
            if (trial := self.trial(sizes, _calls_to_compare(*paths))) is None:
                if is_covered and trials and 0 in sizes.values():  # No guard would say so.
                    paths = _without(paths, [sizes])
                continue
            trials.append(trial)
            if not is_covered:
                exports += 1
                if (path := self._other_path(sizes, main)) is not None:
                    paths.append(path)
                    probes += sizes_beyond(path, self._specs)
        return paths, trials

    def _other_path(self, sizes: Sizes, main: Path) -> Path | None:
        """None if one program cannot hold both. A call with such sizes is then refused."""

        def outline(path: Path) -> object:
            return [(name, len(shape)) for name, shape in path.outputs.items()], path.dtypes

        try:
            path = convert(self._export(sizes, torch.export.Dim.AUTO), self._specs)
            assemble(self._specs, [path], [])
        except CompileError:
            return None
        return path if outline(path) == outline(main) and all_hold(path.guards, sizes) else None

    def effect_of_training(self, trial: Trial | None) -> str | None:
        if trial is None:
            return None
        own = private_copy(self._module)
        for part in own.modules():  # What `ExportedProgram.module` gives refuses `eval`.
            part.training = False
        evaluated = run_eagerly(own, trial.inputs)
        is_same = evaluated is not None and all(
            len(left) == len(right)
            and all(np.array_equal(*pair, equal_nan=True) for pair in zip(left, right, strict=True))
            for left, right in zip(evaluated, trial.expected, strict=True)
        )
        return None if is_same else "its results"

    def checked(
        self, paths: Sequence[Path], trials: Sequence[Trial], load: Loader, may_export: bool
    ) -> Program:
        """The program, if it agrees with the module in each trial that it accepts.

        Sizes of 0 and 1 are special cases all through PyTorch, which records no guard for some
        tests of them. So one that differs gets a path of its own, or else is refused in a call.
        """
        paths = with_common_state(paths, self._specs)
        trials = [trial for trial in trials if _covers(paths, trial.sizes)]
        program = assemble(self._specs, paths, [trial.sizes for trial in trials])
        is_random = bool(program.default_function.attrs.get("random"))
        comparison = Comparison(self._module, is_random, paths[0].has_halves)
        differing = []
        with load(program) as compiled:
            for trial in trials:
                is_example = trial.sizes == paths[0].example
                if problem := _problem(compiled.instance(), comparison, trial, is_example):
                    if is_example or not special_sizes(trial.sizes):
                        raise self._refusal(trial, problem)
                    differing.append(trial.sizes)
        if not differing:
            return program
        paths = _without(paths, differing)
        for sizes in differing if may_export else ():
            if len(paths) < MAX_PATHS and not _covers(paths, sizes):
                paths += filter(None, [self._other_path(sizes, paths[0])])
        return self.checked(paths, trials, load, may_export=False)

    def _refusal(self, trial: Trial, problem: str) -> CompileError:
        sizes = ", ".join(f"{label} = {size}" for label, size in trial.sizes.items())
        return CompileError(
            f"PyTorch's export of {self.name} does not give the model's own results"
            f"{f' with {sizes}' if sizes else ''}: {problem}. An export freezes attributes that "
            "change, and Python's and NumPy's random numbers: use buffers, and draw with torch. If "
            "the model has neither, an operator is mistranslated: write that step with others"
        )


def _problem(compiled: Any, comparison: Comparison, trial: Trial, is_example: bool) -> str | None:
    try:
        results = [list(compiled(*each, named=True).values()) for each in trial.inputs]
    except InputError as error:
        # A refusal is no wrong answer, but a program that refuses its own example is useless.
        return f"it fails ({error})" if is_example else None
    return comparison.difference(trial, results, list(compiled.outputs))

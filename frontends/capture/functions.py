"""Turns Python functions into the functions of a program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import CompileError, Error, InputError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Function, Program, TensorType, Value, unique_name
from .builder import KEY, Capture, add_op, refuse
from .lost_writes import refuse_lost_writes
from .spec import Spec
from .trace_checks import trace_checked, warn_of_unrolling
from .tracer import Tracer, lift


def capture(functions: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]) -> Program:
    def build(building: Capture) -> None:
        for name in functions:
            building.program.functions[name] = None  # type: ignore[assignment]
        for name, (fn, examples) in functions.items():
            _capture_python(building, name, fn, examples)

    program = trace_checked(build, [fn for fn, _ in functions.values()])
    for function in program.of_kind("public"):
        warn_of_unrolling(function.body)
    return program


def _capture_python(
    building: Capture, name: str, fn: Callable[..., Any], examples: Sequence[Any]
) -> None:
    specs = [_spec(example) for example in examples]
    inputs = dict(zip(parameter_names(fn, len(specs)), specs, strict=True))
    given: dict[str, Tracer] = {}

    def run(*arguments: Tracer) -> Mapping[str, Any]:
        given.update(zip(inputs, arguments, strict=True))
        for argument, example in zip(arguments, examples, strict=True):
            if isinstance(example, np.ndarray | np.generic):
                argument.is_scalar = isinstance(example, np.generic)
        return _name_outputs(fn(*arguments))

    capture_function(building, name, inputs, run)
    refuse_lost_writes(building.program.functions[name].body, given)


def _spec(example: Any) -> Spec:
    if isinstance(example, Spec):
        return Spec(example.shape, example.dtype)  # A module's own spec may stand for strings.
    if isinstance(example, tuple | str):
        raise InputError(f"each argument needs a tl.Spec or an example array, but got {example!r}")
    array = np.asarray(example)
    return Spec(array.shape, array.dtype)


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise CompileError(f"only a plain function can be traced, but got {fn!r}")
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return [f"arg{number}" for number in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        name = getattr(fn, "__name__", "the function")
        raise CompileError(
            f"{name} needs a Spec for each argument, and got {count}: {error}"
        ) from None
    names = []
    for name, given in bound.items():
        names += [f"{name}{n}" for n in range(len(given))] if isinstance(given, tuple) else [name]
    return names if len(set(names)) == count else [f"arg{number}" for number in range(count)]


def _name_outputs(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        outputs = dict(returned)
    elif isinstance(returned, tuple | list):
        numbered = [f"output{number}" for number in range(len(returned))]
        outputs = dict(zip(getattr(returned, "_fields", numbered), returned, strict=True))
    else:
        outputs = {} if returned is None else {"output": returned}
    for name, output in outputs.items():
        if not isinstance(name, str) or output is None or isinstance(output, tuple | dict):
            raise refuse(
                "a function returns an array, a flat tuple of them, or a dict of them by name"
            )
    return outputs


def capture_function(
    capture: Capture, name: str, inputs: Mapping[str, Spec], run: Callable[..., Mapping[str, Any]]
) -> None:
    """Add the public function `name`, which does what `run` does to tracers of `inputs`."""
    # Names that start with "#" belong to the indices of loops.
    named = {
        s: s.replace("#", "_") for spec in inputs.values() for s in spec.shape if isinstance(s, str)
    }
    capture.sizes = {label: dims.symbol(label) for label in named if "#" not in label}
    capture.namer.reserve(capture.sizes)
    capture.sizes.update(
        (label, capture.namer.fresh(named[label])) for label in named if "#" in label
    )

    def size_of(owner: str, axis: int, size: Any) -> Dim:
        if size is None:
            return capture.namer.fresh(f"{owner}.{axis}".replace("#", "_"))
        return capture.sizes[size] if isinstance(size, str) else int(size)

    with capture.active(), capture.nested() as scope:
        for owner, spec in inputs.items():
            shape = tuple(size_of(owner, axis, size) for axis, size in enumerate(spec.shape))
            scope.block.arguments.append(Value(TensorType(shape, spec.dtype)))
        try:
            outputs = run(*map(Tracer, scope.block.arguments))
        except ValueError as error:
            # Storing a traced value in one element of a plain array hides the real error so.
            if isinstance(error.__cause__, CompileError) and not isinstance(error, Error):
                raise error.__cause__ from None
            raise
        results = [lift(output).value for output in outputs.values()]
        for state, value in scope.states.items():
            if state is not KEY and value is not scope.first_states[state]:
                add_op("global.store", [value], name=capture.state_names[state])
        add_op("return", results)
    attrs: dict[str, Any] = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
    if len(scope.block.arguments) > len(inputs):
        attrs["inputs"] += (unique_name(KEY, inputs),)
        attrs |= {"random": True, "seed": capture.seed}
    capture.program.add(Function(name, "public", scope.block, attrs))

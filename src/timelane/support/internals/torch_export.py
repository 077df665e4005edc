"""What PyTorch's exporter knows but does not publish. Importing this imports torch.

The tests of the PyTorch frontend are its self-check.
"""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

torch: Any = importlib.import_module("torch")
pytree: Any = importlib.import_module("torch.utils._pytree")
DispatchMode: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


def without_assuming_two() -> contextlib.AbstractContextManager[object]:
    """An export otherwise takes each size to be at least 2, and records no guard for `n > 1`."""
    config = importlib.import_module("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


def _varying_sizes(values: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(values):
        sizes = leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,)
        yield from (size for size in sizes if isinstance(size, torch.SymInt))


def _shape_env(values: Any) -> Any:
    """The exporter's record of the sizes in a nest of its tensors. None if all are fixed."""
    return next((size.node.shape_env for size in _varying_sizes(values)), None)


@contextlib.contextmanager
def recording_no_guards(values: Any) -> Iterator[None]:
    env = _shape_env(values)
    with contextlib.nullcontext() if env is None else env.suppress_guards():
        yield


def expression_of(size: Any) -> Any:
    """A number or a symbolic one, in SymPy."""
    sympy = importlib.import_module("sympy")
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size, strict=True)


def example_of(size: Any) -> int | None:
    """The value that a size had in the export's example. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def as_python(expression: Any) -> str:
    printers = importlib.import_module("torch.utils._sympy.printers")
    return str(printers.PythonPrinter().doprint(expression))


def recorded_guards(inputs: Any) -> list[Any]:
    """All that has been assumed in this process about the sizes of an export's `inputs`."""
    env = _shape_env(inputs)
    return [] if env is None else [env.replace(guard.expr) for guard in env.guards]


def stored_guards(exported: Any, inputs: Any) -> list[str]:
    """The guards of an export that came from a file, as Python such as `L['x'].size()[0] > 4`."""
    was_made_here = any(
        symbol in size.node.shape_env.var_to_sources
        for size in _varying_sizes(inputs)
        for symbol in size.node.expr.free_symbols
    )
    return [] if was_made_here else list(exported._guards_code)


def named_symbols(inputs: Any) -> set[Any]:
    """The sizes whose ranges were declared with a `torch.export.Dim`. A file does not say."""
    env = _shape_env(inputs)
    sources = {} if env is None else env.var_to_sources
    return {
        symbol
        for symbol, own in sources.items()
        if any(source.name in env.source_name_to_debug_name for source in own)
    }


@functools.cache
def _standard_translations(opset: int) -> Any:
    registration = importlib.import_module("torch.onnx._internal.exporter._registration")
    return registration.ONNXRegistry.from_torchlib(opset_version=opset)


def to_onnx(
    exported: Any, opset: int, translations: Mapping[Any, Callable[..., Any] | None]
) -> Any:
    """`torch.onnx.export` without its last steps, which convert the model to `opset` and optimise
    it. They would drop the new values of buffers, and the conditions of assertions.

    An operator whose translation is None is decomposed.
    """
    registry = copy.copy(_standard_translations(opset))
    registry.functions = {
        name: list(known)
        for name, known in registry.functions.items()
        if translations.get(known[0].fx_target, known) is not None
    }
    for operator, translate in translations.items():
        if translate is not None:
            registry.register_op(operator, translate)
    # PyTorch would run the code of the guards, and take its tests for the model's.
    bare = copy.copy(exported)
    bare._guards_code, bare._example_inputs = [], None
    core = importlib.import_module("torch.onnx._internal.exporter._core")
    return core.export(bare, registry=registry, verbose=False, optimize=False, opset_version=None)


def arguments_of(node: Any) -> dict[str, Any]:
    """The arguments of an ATen operator's node by name, with its defaults."""
    formals = getattr(getattr(node.target, "_schema", None), "arguments", ())
    defaults = {each.name: each.default_value for each in formals}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)

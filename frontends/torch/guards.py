"""The guards of an export: the conditions on its inputs' sizes under which it is the model."""

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import CompileError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...support.internals import torch_export
from ...support.internals.torch_export import example_of, expression_of, pytree, torch
from ..capture.spec import Spec
from .conditions import Inexpressible, read_size
from .nodes import calls_in, input_examples, operator_name, squeezed_sizes

sympy: Any = importlib.import_module("sympy")

Sizes = Mapping[str, int]
"""The value of each size that varies, by its label."""

_NAME = re.compile(r"L\[[^ ]*?\.size\(\)\[\d+\]|\b[A-Za-z_]\w*")


@dataclass(frozen=True)
class Guard:
    holds: Dim
    """1 or 0. Its symbols are labels."""
    text: str


def evaluated(size: Dim, sizes: Sizes) -> int:
    return dims.evaluate(size, {dims.Symbol(label): value for label, value in sizes.items()})


class ExportSizes:
    """Expresses the sizes in an export by the labels that `specs` give its inputs' sizes.

    An input that is a Python int has its own name for a label.
    """

    def __init__(self, exported: Any, specs: Mapping[str, Spec]) -> None:
        self._exported, self._inputs = exported, input_examples(exported)
        self._names: dict[str, Dim] = {}
        self._equalities: list[str] = []
        self.example: dict[str, int] = {}
        """The sizes that it was exported with."""
        for (name, spec), example in zip(specs.items(), self._inputs, strict=True):
            is_tensor = isinstance(example, torch.Tensor)
            pairs = zip(spec.shape, example.shape, strict=True) if is_tensor else [(name, example)]
            for label, size in pairs:
                if isinstance(label, str):
                    self.example[label] = example_of(size) or 0
                self._learn(label, expression_of(size))
        self._learn_sources(specs)

    def _learn(self, label: str | int, expression: Any) -> None:
        """PyTorch knows a size as a symbol, a number, or a multiple of a symbol plus a number."""
        size = dims.symbol(label) if isinstance(label, str) else label
        for symbol in expression.free_symbols:
            if symbol.name not in self._names and expression.is_polynomial(symbol):
                offset, factor = expression.subs(symbol, 0), expression.diff(symbol)
                if offset.is_Integer and factor.is_Integer and factor > 0:
                    self._names[symbol.name] = dims.floordiv(size - int(offset), int(factor))
        self._names[alias := f"size{len(self._names)}"] = size
        self._equalities.append(f"{alias} == {torch_export.as_python(expression)}")

    def _learn_sources(self, specs: Mapping[str, Spec]) -> None:
        """A file's guards know a size by the way to it from the arguments of `forward`."""
        signature = self._exported.module_call_graph[0].signature
        graph = self._exported.graph_signature
        formals = [each.arg for each in graph.input_specs if each.kind.name == "USER_INPUT"]
        positional, named = signature.in_spec.unflatten(range(len(formals)))
        parameters = signature.forward_arg_names or map(str, range(len(positional)))
        arguments = dict(zip(parameters, positional, strict=False)) | named
        given = iter(specs.items())
        for path, number in pytree.tree_leaves_with_path(arguments):
            if not hasattr(formals[number], "value"):
                self._learn_source(f"L{pytree.keystr(path)}", number, *next(given))

    def _learn_source(self, source: str, number: int, name: str, spec: Spec) -> None:
        from_star_args = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source)
        for each in (source, from_star_args, f"L['flat_args'][{number}]"):
            if name in self.example:
                self._names[each] = dims.symbol(name)
            for axis, label in enumerate(spec.shape):
                size = dims.symbol(label) if isinstance(label, str) else label
                self._names[f"{each}.size()[{axis}]"] = size

    def size(self, size: Any) -> Dim | None:
        """None if it depends on more than the inputs' sizes."""
        try:
            return read_size(torch_export.as_python(expression_of(size)), self._names)
        except Inexpressible:
            return None

    def guards(self) -> list[Guard]:
        """Converting an export to ONNX adds to its guards, so ask only after that."""
        conditions = [*torch_export.recorded_guards(self._inputs), *self._implied()]
        # The others are about data, or about the sizes inside a loop's body.
        texts = [
            torch_export.as_python(each)
            for each in conditions
            if all(symbol.name in self._names for symbol in each.free_symbols)
        ]
        texts += torch_export.stored_guards(self._exported, self._inputs)
        guards: dict[Dim, Guard] = {}
        for guard in map(self._guard, [*self._equalities, *texts]):
            guards.setdefault(guard.holds, guard)
        return [guard for holds, guard in guards.items() if holds != 1]

    def _implied(self) -> Iterator[Any]:
        """The conditions that PyTorch records in other ways than as guards."""
        declared = torch_export.named_symbols(self._inputs)
        for size, bounds in self._exported.range_constraints.items():
            # PyTorch gives 2 as the least of a size that has no limit, and itself takes 0 and 1.
            if bounds.lower.is_Integer and (bounds.lower != 2 or size in declared):
                yield sympy.Ge(size, bounds.lower, evaluate=False)
            if bounds.upper.is_Integer and bounds.upper < 2**62:
                yield sympy.Le(size, bounds.upper, evaluate=False)
        for node in calls_in(self._exported):
            arguments = [getattr(each, "meta", {}).get("val", each) for each in node.args]
            if operator_name(node.target) == "_assert_scalar":
                yield expression_of(arguments[0])
            for size in squeezed_sizes(operator_name(node.target), arguments, node.kwargs).values():
                if example_of(size) != 1:
                    yield sympy.Ne(expression_of(size), 1, evaluate=False)

    def _guard(self, text: str) -> Guard:
        shown = _NAME.sub(lambda name: self._shown(name[0]), text)
        try:
            return Guard(read_size(text, self._names), shown)
        except Inexpressible:
            raise CompileError(
                f"PyTorch's export holds only where {shown[:200]}, which Timelane cannot check in "
                "a call: export the model with those sizes fixed"
            ) from None

    def _shown(self, name: str) -> str:
        size = self._names.get(name, name)
        return getattr(isinstance(size, dims.Expr) and dims.as_symbol(size), "name", str(size))


def excluding(sizes: Sizes) -> Guard:
    """It holds unless all those labels have those values."""
    gaps = (dims.symbol(label) - size for label, size in sizes.items())
    holds = dims.minimum(dims.total(dims.maximum(gap, -gap) for gap in gaps), 1)
    return Guard(holds, " or ".join(f"{label} != {size}" for label, size in sizes.items()))


def all_hold(guards: Sequence[Guard], sizes: Sizes) -> bool:
    return all(evaluated(guard.holds, sizes) for guard in guards)

"""Checks the inputs of a call, and packs its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from ...errors import InputError
from ...frontends.capture.spec import Spec, spec_of
from ...queues.memory.allocator import Allocator, DeviceTensor
from ...queues.pending import Pending
from ...scheduler.ir.carry import named_outputs
from ...scheduler.ir.program import Array, Function, Value, signature_symbols
from .conversion import TINY_BYTES, HostInput, converted, is_usable, read
from .labels import Keys, Labels, as_strings

Shape = tuple[int, ...]


class Outputs(tuple[Any, ...]):
    """The results of a call: a tuple that also takes their names."""

    _fields: tuple[str, ...]

    def __new__(cls, values: Sequence[Any], names: tuple[str, ...]) -> Outputs:
        outputs = super().__new__(cls, values)
        outputs._fields = names
        return outputs

    def __reduce__(self) -> tuple[type[Outputs], tuple[Any, ...]]:
        return Outputs, (tuple(self), self._fields)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._fields:
                raise KeyError(f"there is no output {key!r}, only {list(self._fields)}")
            key = self._fields.index(key)
        return super().__getitem__(key)

    def __contains__(self, item: object) -> bool:
        return item in self._fields if isinstance(item, str) else super().__contains__(item)

    def keys(self) -> list[str]:
        """The names, which makes `dict(outputs)` work."""
        return list(self._fields)


class Signature:
    """What one public function takes and gives."""

    def __init__(self, function: Function) -> None:
        arguments = function.body.arguments
        self.name = function.name
        attrs, self._labels = function.attrs, Labels(function.attrs)
        self._keys = Keys(attrs.get("seed")) if attrs.get("random") else None
        self.argument_names: tuple[str, ...] = attrs["inputs"]
        """The inputs, and then the key of a function that draws random numbers."""
        self.input_names = self.argument_names[: None if self._keys is None else -1]
        carry, flag = dict(attrs.get("carry", ())), attrs.get("past_flag")
        self.past_flag = None if flag is None else self.input_names.index(flag)
        self.optional = frozenset(
            at for at, name in enumerate(self.input_names) if name in carry or name == flag
        )
        """The positions of the inputs that a call may leave out."""
        self.required_names = tuple(
            name for at, name in enumerate(self.input_names) if at not in self.optional
        )
        self.carried = [self.input_names.index(name) for name in carry]
        self.passed = [at for at in range(len(arguments)) if at not in self.optional]
        """The inputs that a plan takes: the required ones, and then the flag."""
        self.passed += [] if self.past_flag is None else [self.past_flag]
        outputs = {n: v for n, v in named_outputs(function).items() if n not in carry.values()}
        self.output_names, results = tuple(outputs), list(outputs.values())
        self.has_labels = bool(self._labels.outputs)
        self.inputs = self._specs(self.input_names, arguments, is_input=True)
        self.outputs = self._specs(self.output_names, results, is_input=False)
        self.output_dtypes = [result.dtype for result in results]
        self.argument_dtypes = [argument.dtype for argument in arguments]
        # A fixed size stands for itself, and the size in register i for -1 - i.
        self._symbols = signature_symbols(function)
        self._patterns = [
            [d if isinstance(d, int) else -1 - self._symbols.index(min(d.symbols)) for d in v.shape]
            for v in arguments
        ]

    def _specs(
        self, names: Sequence[str], values: Sequence[Value], is_input: bool
    ) -> Mapping[str, Spec]:
        specs = zip(names, (spec_of(value.tensor) for value in values), strict=False)
        return MappingProxyType({n: self._labels.describe(n, spec, is_input) for n, spec in specs})

    def arrange(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments in order, from inputs by position or in one mapping.

        A key is no array, so a call that has one never skips this on the strength of its layouts.
        """
        inputs = self._in_order(args)
        return inputs if self._keys is None else (*inputs, self._keys.draw())

    def _in_order(self, args: Sequence[Any]) -> Sequence[Any]:
        names, required = self.input_names, self.required_names
        if len(args) == 1 and type(args[0]) is not np.ndarray and isinstance(args[0], Mapping):
            given = args[0]
            if all(map(given.__contains__, required)) and all(map(self.inputs.__contains__, given)):
                return [*map(given.get, names)]
            problems = [f"input {name!r} is missing" for name in required if name not in given]
            problems += [f"there is no input {key!r}" for key in given if key not in names]
            raise InputError(
                f"{'; '.join(problems)}: expected {list(required)}, but got {list(given)}"
            )
        if len(args) == len(names):
            return args
        if len(args) != len(required):
            raise InputError(
                f"expected {len(required)} inputs, {list(required)}, but got {len(args)}"
            )
        return [*map(dict(zip(required, args, strict=True)).get, names)]

    def accept(self, position: int, item: Any, allocator: Allocator) -> Any:
        """An input as the device's own memory, or else as a `HostInput`; either has its shape."""
        name, dtype = self.argument_names[position], self.argument_dtypes[position]
        if name in self._labels.inputs:
            item = self._labels.encode(name, item)
        elif type(item) is DeviceTensor:
            if item.allocator is allocator and item.dtype == dtype:
                return item
            item = item.on_host()
        array = read(name, item, dtype)
        if allocator.shares_host_memory:
            is_tiny = array.size * dtype.itemsize <= TINY_BYTES
            if not is_usable(array, dtype):
                if is_tiny:
                    return converted(name, array, dtype)
            elif is_tiny or array is item or not array.flags.owndata:
                return array
        return HostInput(name, array.shape, dtype, partial(read, name, item, dtype), array)

    def convert(self, position: int, item: Any) -> Array:
        """`item` as a contiguous array of the input's dtype. It is `item` itself if that is one."""
        name, dtype = self.input_names[position], self.argument_dtypes[position]
        if name in self._labels.inputs:
            return as_strings(name, item)
        array = read(name, item, dtype)
        return array if is_usable(array, dtype) else converted(name, array, dtype)

    def operand(self, position: int, pending: Pending) -> Any:
        """What a `Pending` input that has succeeded stands for."""
        name = self.input_names[position]
        try:
            result = pending.operation.operand(pending.path)
        except (LookupError, TypeError) as error:
            raise InputError(f"input {name!r} is no part of its Pending: {error}") from None
        if isinstance(result, Outputs):
            raise InputError(
                f"input {name!r} is a Pending with the outputs {result.keys()}: "
                "choose one, as in `pending[0]`"
            )
        return result

    def measure(self, shapes: Sequence[Shape | None]) -> tuple[int, ...]:
        """The value of each dynamic size, after checking every shape that is known."""
        sizes = [-1] * len(self._symbols)
        for position, shape in enumerate(shapes):
            if shape is None:
                continue
            pattern = self._patterns[position]
            if len(shape) != len(pattern):
                raise self._mismatch(position, shape, f"{len(pattern)} axes, not {len(shape)}")
            for want, size in zip(pattern, shape):  # noqa: B905 (strict costs time)
                if want < 0 and sizes[-1 - want] < 0:
                    sizes[-1 - want] = size
                elif size != (want if want >= 0 else sizes[-1 - want]):
                    raise self._mismatch(position, shape, self._origin(want, sizes, shapes))
        return tuple(sizes)

    def shape_of(self, position: int, sizes: Sequence[int]) -> Shape:
        """That of an input, with -1 where `measure` has found no size."""
        return tuple(want if want >= 0 else sizes[-1 - want] for want in self._patterns[position])

    def _origin(self, want: int, sizes: list[int], shapes: Sequence[Shape | None]) -> str:
        if want >= 0:
            return ""
        first = next(
            at for at, p in enumerate(self._patterns) if want in p and shapes[at] is not None
        )
        name = self._symbols[-1 - want].name
        return f"{name} is {sizes[-1 - want]} in input {self.input_names[first]!r}"

    def _mismatch(self, position: int, shape: Shape, detail: str) -> InputError:
        name = self.input_names[position]
        return InputError(
            f"input {name!r} must have shape {self.inputs[name].shape}"
            f"{f' ({detail})' if detail else ''}, but has shape {shape}"
        )

    def decode(self, position: int, result: Any) -> Any:
        return self._labels.decode(self.output_names[position], result)

    def pack(self, results: Sequence[Any], named: bool = False) -> Any:
        if self.has_labels:
            results = [self.decode(*pair) for pair in enumerate(results)]
        if named:
            return dict(zip(self.output_names, results, strict=True))
        if len(results) == 1:
            return results[0]
        return Outputs(results, self.output_names) if results else None

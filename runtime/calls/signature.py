"""Checks the inputs of a call, and packs its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from ...errors import InputError, OutOfMemory
from ...frontends.capture.spec import spec_of
from ...queues.fence import REACHED, Fence
from ...queues.memory.storage import Storage
from ...queues.pending import Pending
from ...scheduler.ir.program import Array, DType, Function, signature_symbols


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


class Signature:
    """What one public function takes and gives."""

    def __init__(self, function: Function) -> None:
        arguments, results = function.body.arguments, function.body.ops[-1].operands
        self.input_names: tuple[str, ...] = function.attrs["inputs"]
        self.output_names: tuple[str, ...] = function.attrs["outputs"]
        self.inputs, self.outputs = (
            MappingProxyType({n: spec_of(v.tensor) for n, v in zip(names, values, strict=True)})
            for names, values in ((self.input_names, arguments), (self.output_names, results))
        )
        self.output_dtypes = [result.dtype for result in results]
        self._dtypes = [argument.dtype for argument in arguments]
        # A fixed size stands for itself, and the size in register i for -1 - i.
        self._symbols = signature_symbols(function)
        self._patterns = [
            [d if isinstance(d, int) else -1 - self._symbols.index(min(d.symbols)) for d in v.shape]
            for v in arguments
        ]

    def arrange(self, args: Sequence[Any]) -> Sequence[Any]:
        """The inputs in order, from positions or from one mapping."""
        names = self.input_names
        if len(args) == 1 and type(args[0]) is dict and tuple(args[0]) == names:
            return tuple(args[0].values())
        if len(args) == 1 and type(args[0]) is not np.ndarray and isinstance(args[0], Mapping):
            given = args[0]
            if len(given) == len(names) and all(name in given for name in names):
                return [given[name] for name in names]
            problems = [f"input {name!r} is missing" for name in names if name not in given]
            problems += [f"there is no input {key!r}" for key in given if key not in names]
            raise InputError(
                f"{'; '.join(problems)}: expected {list(names)}, but got {list(given)}"
            )
        if len(args) != len(names):
            raise InputError(f"expected {len(names)} inputs, {list(names)}, but got {len(args)}")
        return args

    def match(self, args: Sequence[Any]) -> list[Any] | None:
        """The inputs followed by their sizes, if all are arrays that need no conversion."""
        args = self.arrange(args)
        for item, dtype in zip(args, self._dtypes):  # noqa: B905
            if type(item) is not np.ndarray or item.dtype != dtype:
                return None
            flags = item.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
        return [*args, *self.measure(args)]

    def accept(self, args: Sequence[Any]) -> tuple[list[Any], list[int], Fence]:
        """The inputs in order, their sizes, and the fence of those that are still `Pending`."""
        inputs: list[Any] = []
        after = REACHED
        for position, item in enumerate(self.arrange(args)):
            if type(item) is Pending:
                after = Fence.join(after, item)
                inputs.append(item)
            else:
                inputs.append(self.convert(position, item))
        arrays = inputs if after is REACHED else [None if type(i) is Pending else i for i in inputs]
        return inputs, self.measure(arrays), after

    def resolve(self, inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """`inputs` with the result of each `Pending` in its place, and their sizes."""
        resolved = list(inputs)
        for position, item in enumerate(inputs):
            if type(item) is Pending:
                name = self.input_names[position]
                try:
                    result = item._outcome()
                except (LookupError, TypeError) as error:
                    raise InputError(f"input {name!r} is no part of its Pending: {error}") from None
                if isinstance(result, Outputs):
                    raise InputError(
                        f"input {name!r} is a Pending with the outputs {list(result._fields)}: "
                        "choose one, as in `pending[0]`"
                    )
                # A copy, because the same result is also its own caller's to change.
                resolved[position] = self.convert(position, result).copy()
        return resolved, self.measure([i.array if type(i) is Storage else i for i in resolved])

    def convert(self, position: int, item: Any) -> Array:
        """`item` as a contiguous array of the input's dtype. It is `item` itself if that is one."""
        dtype = self._dtypes[position]
        if type(item) is np.ndarray and item.dtype == dtype:
            flags = item.flags
            if flags.c_contiguous and flags.aligned:
                return item
        return _convert(self.input_names[position], item, dtype)

    def measure(self, arrays: Sequence[Array | None]) -> list[int]:
        """The value of each dynamic size, after checking the shape of every array that is there."""
        sizes = [-1] * len(self._symbols)
        for position, array in enumerate(arrays):
            if array is None:
                continue
            pattern = self._patterns[position]
            if array.ndim != len(pattern):
                raise self._mismatch(position, array, f"{len(pattern)} axes, not {array.ndim}")
            for want, size in zip(pattern, array.shape):  # noqa: B905 (strict costs time)
                if want < 0 and sizes[-1 - want] < 0:
                    sizes[-1 - want] = size
                elif size != (want if want >= 0 else sizes[-1 - want]):
                    raise self._mismatch(position, array, self._origin(want, sizes, arrays))
        return sizes

    def _origin(self, want: int, sizes: list[int], arrays: Sequence[Array | None]) -> str:
        if want >= 0:
            return ""
        first = next(
            at for at, p in enumerate(self._patterns) if want in p and arrays[at] is not None
        )
        name = self._symbols[-1 - want].name
        return f"{name} is {sizes[-1 - want]} in input {self.input_names[first]!r}"

    def _mismatch(self, position: int, array: Array, detail: str) -> InputError:
        name = self.input_names[position]
        return InputError(
            f"input {name!r} must have shape {self.inputs[name].shape}"
            f"{f' ({detail})' if detail else ''}, but has shape {array.shape}"
        )

    def pack(self, results: Sequence[Any]) -> Any:
        if len(results) == 1:
            return results[0]
        return Outputs(results, self.output_names) if results else None


def _convert(name: str, item: Any, dtype: DType) -> Array:
    if isinstance(item, np.ma.MaskedArray):
        raise InputError(f"input {name!r} is a masked array: pass `.filled(value)` instead")
    array = _as_array(name, item, dtype)
    kinds = {"b": "b", "i": "iu", "u": "iu", "f": "f"}[dtype.kind]
    # Python's own numbers have no dtype to keep: 1 may be a float, and [] may be anything.
    untyped = isinstance(item, list | tuple | range | int) and (
        array.size == 0 or (dtype.kind == "f" and array.dtype.kind in "iu")
    )
    if array.dtype.kind not in kinds and not untyped:
        raise InputError(f"input {name!r} must be {dtype}, but is {_describe(item, array)}")
    try:
        with np.errstate(all="ignore"):
            converted = np.asarray(array, dtype, "C")
    except (MemoryError, ValueError) as error:  # A broadcast view can stand for any size.
        raise OutOfMemory(f"there is no room for a copy of input {name!r}: {error}") from None
    if (lost := _overflowing(array, converted)) is not None:
        raise InputError(
            f"input {name!r} must be {dtype}, but is {array.dtype.name}, and holds {lost}, "
            "which does not fit"
        )
    return converted if converted.flags.aligned else converted.copy()


def _as_array(name: str, item: Any, dtype: DType) -> Array:
    try:
        if isinstance(item, np.ndarray | np.generic) or not hasattr(item, "__dlpack__"):
            array = np.asarray(item)
            # The short floats of ml_dtypes, such as bfloat16, are of no kind that NumPy knows.
            short = array.dtype.kind == "V" and "float" in array.dtype.name
            return array.astype(np.float32) if short and dtype.kind == "f" else array
        if hasattr(item, "resolve_neg"):
            # PyTorch negates some views lazily, and DLPack would lose that sign.
            short = str(item.dtype) == "torch.bfloat16" and dtype.kind == "f"
            return np.from_dlpack(item.float().resolve_neg() if short else item.resolve_neg())
        return np.from_dlpack(item)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        given = type(item).__name__ + (f" of {item.dtype}" if hasattr(item, "dtype") else "")
        raise InputError(
            f"input {name!r} must be an array of {dtype}, but this {given} cannot be read as "
            f"one: {error}"
        ) from None


def _describe(item: Any, array: Array) -> str:
    if array.dtype.kind in "biufc" or isinstance(item, np.ndarray):
        return array.dtype.name
    if not array.ndim and not isinstance(item, int):
        return "None" if item is None else f"a {type(item).__name__}"
    odd = next((each for each in array.flat if not isinstance(each, int | float)), 0)
    if isinstance(odd, int):
        return "an integer of more than 64 bits"
    return f"a {type(item).__name__} that holds {type(odd).__name__.rstrip('_')}"


def _overflowing(array: Array, converted: Array) -> Any:
    """An element of `array` that the type of `converted` cannot hold, or None."""
    if not array.size or np.can_cast(array.dtype, converted.dtype):
        return None
    if converted.dtype.kind != "f":
        limits = np.iinfo(converted.dtype)
        ends = int(array.min()), int(array.max())
        return next((end for end in ends if not limits.min <= end <= limits.max), None)
    infinite = np.isinf(converted)
    return next(iter(array[infinite & np.isfinite(array)]), None) if infinite.any() else None

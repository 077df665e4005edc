"""The description of an input or an output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...scheduler.ir import dims
from ...scheduler.ir.program import DTYPE_NAMES, MAX_RANK, DType, TensorType


class Symbolic:
    """The base of the sizes that a traced function sees."""

    __slots__ = ()


@dataclass(frozen=True, init=False)
class Spec:
    """A shape and a dtype. A size is a number, a name that stands for any size, or None.

    Sizes with the same name must be equal within one call. Each None is a size of its own.
    """

    shape: tuple[Any, ...]
    dtype: DType

    def __init__(
        self, shape: Sequence[int | str | None] | int | str, dtype: DTypeLike = "float32"
    ) -> None:
        try:
            sizes = (shape,) if isinstance(shape, int | str | Symbolic) else tuple(shape)
            kind = np.dtype(np.dtype(dtype).newbyteorder("=").str)
        except TypeError as error:
            raise InputError(f"a Spec takes a shape and a dtype: {error}") from None
        for size in sizes:
            number = isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 0
            if not (number or size is None or isinstance(size, str | Symbolic)):
                raise InputError(f"a size is a number from 0 up, a name or None, but got {size!r}")
        if kind not in DTYPE_NAMES or len(sizes) > MAX_RANK:
            raise InputError(
                f"a tensor holds bools, integers or floats of up to 64 bits in up to {MAX_RANK} "
                f"axes, but got {kind} in {len(sizes)}"
            )
        plain = tuple(int(size) if isinstance(size, np.integer) else size for size in sizes)
        object.__setattr__(self, "shape", plain)
        object.__setattr__(self, "dtype", kind)

    def __repr__(self) -> str:
        return f"Spec({self.shape!r}, {self.dtype.name!r})"


def spec_of(type: TensorType) -> Spec:
    def label(dim: dims.Dim) -> int | str:
        name = dims.as_symbol(dim)
        return dim if isinstance(dim, int) else str(dim) if name is None else name.name

    return Spec(tuple(map(label, type.shape)), type.dtype)

"""`OrtValue` and `IOBinding`, for memory on the CPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArgument
from .outline import ELEMENT_TYPES

_ELEMENT_NUMBERS = {np.dtype(dtype): number for number, (_, dtype) in ELEMENT_TYPES.items()}


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise InvalidArgument(f"a session's memory is on the 'cpu', but got {device_type!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or ONNX's number for one."""
    is_number = isinstance(element_type, int) and element_type in ELEMENT_TYPES
    dtype = np.dtype(ELEMENT_TYPES[element_type][1] if is_number else element_type)
    if dtype.kind not in "biuf":
        raise InvalidArgument(f"only bools, integers and floats can be bound, but got {dtype}")
    return dtype


def _view(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    """The caller's own memory, which the caller keeps alive."""
    dtype = _dtype(element_type)
    length = math.prod(shape) * dtype.itemsize
    if not length:
        return np.empty(tuple(shape), dtype)
    if not address:
        raise InvalidArgument("a buffer that is bound cannot be at the address 0")
    memory = memoryview((ctypes.c_char * length).from_address(address))
    return np.frombuffer(memory, dtype).reshape(tuple(shape))


def is_ort_value(item: object) -> bool:
    """Whether it is ours or the real onnxruntime's."""
    return type(item).__name__ == "OrtValue"


class OrtValue:
    """A tensor that shares the memory of a NumPy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> NDArray[Any]:
        return self._array

    def update_inplace(self, array: NDArray[Any]) -> None:
        _write("the value", self._array, array)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return _ELEMENT_NUMBERS[self._array.dtype]

    def data_type(self) -> str:
        return f"tensor({ELEMENT_TYPES[self.element_type()][0]})"

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor


def _write(title: str, target: NDArray[Any], array: NDArray[Any]) -> None:
    if (target.shape, target.dtype) != (array.shape, array.dtype):
        raise InvalidArgument(
            f"{title} has room for {target.dtype} of shape {target.shape}, but got "
            f"{array.dtype} of shape {array.shape}"
        )
    target[...] = array


class IOBinding:
    """Inputs that are read where they lie, and the places that a run copies its outputs to."""

    _wrap: Any = OrtValue.ortvalue_from_numpy

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, NDArray[Any] | None] = {}
        self._owners: dict[str, Any] = {}
        """The values whose memory the targets are."""
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _view(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives the output new memory."""
        _check_device(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument("`buffer_ptr` needs an `element_type` and a `shape`")
        else:
            self._targets[name] = _view(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        layout = ortvalue.element_type(), ortvalue.shape(), ortvalue.data_ptr()
        self.bind_output(name, ortvalue.device_name(), 0, *layout)
        self._owners[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(map(self._wrap, self._results))

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [np.copy(result) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets, self._owners, self._results = {}, {}, []

    def synchronize_inputs(self) -> None:
        """On the CPU there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def run_with(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        """`run` gives the outputs that it is asked for, from the inputs."""
        if not self._targets:
            raise InvalidArgument("no output is bound")
        results = run(list(self._targets), self._inputs)
        for position, (name, target) in enumerate(self._targets.items()):
            if target is not None:
                _write(f"output {name!r}", target, results[position])
                results[position] = target
        self._results = results

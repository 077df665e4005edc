"""Host calls that run ONNX nodes on the onnx package's reference evaluator.

This file imports onnx only when a node first runs, so that loading a saved module does not.
"""

from typing import Any

import numpy as np

from ...errors import CompileError, InputError
from ...internals import cached_property
from ...scheduler.ir.program import Array, DType, Program, walk
from ..numpy_api.helpers import HostFunction


class Fallback(HostFunction):
    """`model` is a serialised ONNX model that holds a node of the operator `operator`.

    Its inputs and outputs are the host call's, in order. The two fields are all there is to save.
    """

    def __init__(self, operator: str, model: bytes) -> None:
        self.operator = self.__qualname__ = self.__name__ = operator
        self.model = model
        self.fn = self.__call__

    def __reduce__(self) -> tuple[type["Fallback"], tuple[str, bytes]]:
        return Fallback, (self.operator, self.model)

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        from .reading import parse_model

        name = f"the {self.operator} node"
        model = parse_model(self.model, name)
        try:
            return ReferenceEvaluator(model)
        except Exception as error:  # It raises many kinds for a node that it does not know.
            raise CompileError(f"the installed onnx package cannot run {name}: {error}") from error

    def __call__(self, *arrays: Array) -> Any:
        evaluator = self._evaluator
        try:
            with np.errstate(all="ignore"):
                return evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))
        except Exception as error:  # The evaluator raises whatever NumPy does.
            raise InputError(f"{self.operator} cannot take these inputs: {error}") from error

    def unpack(self, returned: Any, types: list[tuple[tuple[Any, ...], DType]]) -> list[Array]:
        try:
            pairs = zip(returned, types, strict=True)
            arrays = [np.array(item, dtype, order="C") for item, (_, dtype) in pairs]
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{self.operator} gave results of another kind: {error}") from None
        for array, (shape, _) in zip(arrays, types, strict=True):
            if array.shape != tuple(shape):
                raise InputError(
                    f"{self.operator} should give shape {shape}, but gave {array.shape}"
                )
        return arrays


def fallback_operators(program: Program) -> list[str]:
    """The operators that `program` leaves to the reference evaluator."""
    calls = (op.attrs.get("fn") for each in program.routines() for op in walk(each.body))
    return sorted({call.operator for call in calls if isinstance(call, Fallback)})

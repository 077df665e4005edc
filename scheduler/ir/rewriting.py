"""Replacing one tensor operation by several."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...support.parameter_files import is_parameter
from . import dims
from .dims import Dim
from .ops import TENSOR_OPS
from .program import Array, Op, Program, TensorType, Value, all_host_blocks, replace_uses


def may_fold(source: Array, result: Array) -> bool:
    """Of a parameter, only a view may be a constant. Kernels would hold a lone element as code."""
    return not is_parameter(source) or (is_parameter(result) and result.size > 1)


class Rewriter:
    """Adds operations in front of the one that is being looked at."""

    def __init__(self, ops: list[Op], location: str) -> None:
        self._ops, self._location = ops, location

    def make(
        self, name: str, operands: Sequence[Value], shape: Sequence[Dim] = (), /, **attrs: Any
    ) -> Value:
        """`shape` matters only where the operation's rule leaves it open."""
        dtype = operands[0].dtype if operands else attrs["value"].dtype
        types = [operand.tensor for operand in operands]
        type = TENSOR_OPS[name].rule(types, attrs, TensorType(tuple(shape), dtype))
        return self.add(name, operands, type, **attrs)

    def add(self, name: str, operands: Sequence[Value], type: TensorType, /, **attrs: Any) -> Value:
        self._ops.append(Op(name, operands, [type], attrs, location=self._location))
        return self._ops[-1].result

    def constant(self, array: Array) -> Value:
        return self.make("constant", (), value=array)

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        if value.shape == tuple(shape):
            return value
        if (constant := value.made_by("constant")) is not None:
            array = constant.attrs["value"]
            if may_fold(array, reshaped := array.reshape(shape)):
                return self.constant(reshaped)
        return self.make("reshape", [value], shape)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        if (inner := value.made_by("transpose")) is not None:
            value, axes = inner.operands[0], [inner.attrs["axes"][axis] for axis in axes]
        if list(axes) == sorted(axes):
            return value
        if (constant := value.made_by("constant")) is not None:
            return self.constant(constant.attrs["value"].transpose(axes))
        return self.make("transpose", [value], axes=tuple(axes))

    def piece(self, value: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
        """A slice along one axis."""
        starts: list[Dim] = [0] * len(value.shape)
        shape, steps = list(value.shape), [1] * len(value.shape)
        shape[axis], starts[axis], steps[axis] = count, start, step
        if (start, count, step) == (0, value.shape[axis], 1):
            return value
        constant, is_fixed = value.made_by("constant"), all(type(n) is int for n in (start, count))
        if constant and is_fixed and not is_parameter(constant.attrs["value"]):
            picked = np.arange(dims.evaluate(count, {})) * step + dims.evaluate(start, {})
            return self.constant(constant.attrs["value"].take(picked, axis))
        return self.make("slice", [value], shape, starts=tuple(starts), steps=tuple(steps))

    def pad(self, value: Value, axis: int, before: Dim, after: Dim) -> Value:
        """With zeros."""

        def zeros(count: Dim) -> list[Value]:
            shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])
            return [self.make("splat", (), shape, value=np.zeros((), value.dtype))] if count else []

        pieces = [*zeros(before), value, *zeros(after)]
        return value if len(pieces) == 1 else self.make("concat", pieces, axis=axis)


def rewrite(program: Program, rule: Callable[[Rewriter, Op], Value | None]) -> None:
    """Replace each operation for which `rule` gives a value. What that leaves unused stays."""
    replacements: dict[Value, Value] = {}
    for block in all_host_blocks(program):
        ops: list[Op] = []
        for op in block.ops:
            op.operands = [replacements.get(operand, operand) for operand in op.operands]
            if (result := rule(Rewriter(ops, op.location), op)) is None:
                ops.append(op)
            else:
                assert result.type == op.result.type
                replacements[op.result] = result
        block.ops = ops
    for function in program.routines():
        replace_uses(function.body, replacements)

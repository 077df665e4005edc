"""Finds the traced form of a NumPy function, and checks the arguments that all share."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..capture.builder import refuse
from ..capture.traced import HANDLERS, HOST_CALL
from ..capture.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

_signature = functools.cache(inspect.signature)

# A result with no axes is a scalar, but for these.
_GIVE_ARRAYS = {
    *(np.where, np.select, np.copy, np.broadcast_to, np.tensordot, np.tile, np.pad, np.roll),
    *(np.zeros_like, np.ones_like, np.empty_like, np.full_like, np.isin, np.expand_dims),
}
_KEEP_THEIR_KIND = {np.reshape, np.squeeze, np.transpose, np.moveaxis, np.astype, np.real, np.imag}


def implements(*functions: object) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def title(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np')}.{function.__name__}"


@implements("function")
def call(function: Any, args: Any, kwargs: Any) -> Any:
    handler = HANDLERS.get(function)
    if handler is None:
        raise refuse(
            f"{title(function)} is not supported on traced values. Write it with functions that "
            f"are, or use {HOST_CALL}"
        )
    kwargs = without_device(kwargs)
    try:
        _signature(handler).bind(*args, **kwargs)
    except TypeError as error:
        try:
            args, kwargs = _without_defaults(function, args, kwargs)
            _signature(handler).bind(*args, **kwargs)
        except (TypeError, ValueError):
            problem = f"{title(function)} is not supported with these arguments: {error}"
            raise refuse(f"{problem}; leave that out, or use {HOST_CALL}") from None
    result = handler(*args, **kwargs)
    is_new = isinstance(result, Tracer) and not any(result is given for given in args)
    if is_new and function not in _KEEP_THEIR_KIND:
        result.is_scalar = function not in _GIVE_ARRAYS
    return result


def without_device(kwargs: Any) -> dict[str, Any]:
    """The array API passes a device along. To NumPy there is one."""
    if kwargs.get("device") not in (None, "cpu"):
        raise refuse(f'the device of a traced array is "cpu", but got {kwargs["device"]!r}')
    return {name: given for name, given in kwargs.items() if name != "device"}


def _without_defaults(function: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """The same call, with optional arguments by name and none that only spells out its default."""
    signature = _signature(function)
    required: list[Any] = []
    optional: dict[str, Any] = {}
    for name, given in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            required += given
        elif parameter.kind is parameter.VAR_KEYWORD:
            optional |= given
        elif parameter.default is parameter.empty:
            required.append(given)
        elif type(given) is not type(parameter.default) or given != parameter.default:
            optional[name] = given
    return required, optional


def axis_of(axis: Any, rank: int) -> int:
    number = operator.index(axis)
    if not -rank <= number < rank:
        raise refuse(f"axis {number} is out of bounds for an array of {rank} axes")
    return number % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(axis_of(axis, rank) for axis in (axes if hasattr(axes, "__len__") else (axes,)))
    if len(set(found)) < len(found):
        raise refuse(f"an axis is repeated in {axes}")
    return found

"""`tl.attention`, and the traced form of the operation that importers share with it."""

from typing import Any

import numpy as np

from ...errors import InputError
from ...scheduler.ir import dims
from ...scheduler.ir.attention import heads_per_key, run_attention
from ...scheduler.ir.program import BOOL, TensorType
from ..capture.builder import emit, require
from ..capture.shaping import broadcast, cast, conform, stretch
from ..capture.tracer import Tracer, is_traced, lift
from .helpers import asarray


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: Any = None,
) -> Any:
    """`softmax(q @ k.mT * scale + mask) @ v`, for arrays of shape [..., heads, tokens, width].

    `k` and `v` may have fewer heads, each of which serves some neighbouring heads of `q`. `mask`
    broadcasts to [..., heads, queries, keys], and is True where a query may attend, or else is
    added to the scores. The queries are the last tokens among the keys, as with a cache. A `causal`
    one sees no later key, and with a `window`, only those fewer than so many tokens away. One that
    sees no key gives zeros. `scale` is `width ** -0.5` unless given.
    """
    q, k, v = map(asarray, (q, k, v))
    if any(x.ndim < 2 or x.dtype.kind != "f" for x in (q, k, v)):
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v))
        raise InputError(f"attention takes floats of shape [..., tokens, width], but got {given}")
    attrs: dict[str, Any] = {"causal": bool(causal), "zeros_for": "masked"}
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, int | np.integer) or window < 1:
            raise InputError(f"`window` must be a fixed integer of at least 1, but is {window!r}")
        attrs["window"] = min(int(window), 2**61)
    terms = {"scale": np.maximum(q.shape[-1], 1) ** -0.5 if scale is None else scale}
    terms |= mask_terms(mask)
    rank, dtype = max(x.ndim for x in (q, k, v)), np.result_type(q.dtype, k.dtype, v.dtype)
    q, k, v = (x[(None,) * (max(rank, 3) - x.ndim)] for x in (q, k, v))
    result = (attend if is_traced(q) else _attend_untraced)(q, k, v, terms, **attrs)
    return (result if rank > 2 else result[0]).astype(dtype, copy=False)


def mask_terms(mask: Any) -> dict[str, Any]:
    if mask is None:
        return {}
    if (mask := asarray(mask)).dtype.kind not in "bf":
        raise InputError(
            f"a mask is of bools, or of floats to add to the scores, but got {mask.dtype}; "
            "for ones and zeros, pass `mask != 0`"
        )
    return {"mask" if mask.dtype == BOOL else "bias": mask}


def attend(q: Any, k: Any, v: Any, terms: dict[str, Any], **attrs: Any) -> Any:
    """Emit the operation, in float32 or float64. Its `terms` may be None, and are broadcast."""
    dtype = np.result_type(q.dtype, k.dtype, v.dtype, np.float32)
    query, key, value = broadcast([cast(lift(x).value, dtype) for x in (q, k, v)], keep=3)
    (*batch, heads, tokens, _), (key_heads, keys, width) = query.shape, key.shape[-3:]
    grouped = heads
    if heads_per_key(heads, key_heads) is None:
        grouped = dims.floordiv(heads, key_heads) * key_heads
        require(heads - grouped, "==", heads, " heads cannot share ", key_heads, " heads of keys")
    query = conform(query, (*batch, grouped, tokens, width), "to go with the keys, the queries")
    value = conform(value, (*key.shape[:-1], value.shape[-1]), "to go with the keys, the values")
    given = {
        name: stretch(
            cast(lift(asarray(term)).value, BOOL if name == "mask" else dtype),
            (*batch, grouped, tokens, 1 if name == "sinks" else keys),
        )
        for name, term in terms.items()
        if term is not None
    }
    if softcap := attrs.pop("softcap", None):
        attrs["softcap"] = np.array(softcap, dtype)
    result = emit("attention", [query, key, value, *given.values()], terms=tuple(given), **attrs)
    return Tracer(conform(result, (*batch, heads, *result.shape[-2:]), "the result"))


def _attend_untraced(q: Any, k: Any, v: Any, terms: dict[str, Any], **attrs: Any) -> Any:
    dtype = np.result_type(q, k, v, np.float32)
    problem = f"queries of shape {q.shape}, keys of {k.shape} and values of {v.shape} do not fit"
    is_shared = heads_per_key(q.shape[-3], k.shape[-3]) is not None
    if not is_shared or q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
        raise InputError(f"{problem} together")
    try:
        batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
        arrays = [np.broadcast_to(np.asarray(x, dtype), batch + x.shape[-3:]) for x in (q, k, v)]
        for name, term in terms.items():
            term = np.asarray(term, BOOL if name == "mask" else dtype)
            arrays.append(np.broadcast_to(term, (*arrays[0].shape[:-1], k.shape[-2])))
    except ValueError as error:
        raise InputError(f"{problem} each other, the mask or the scale: {error}") from None
    with np.errstate(all="ignore"):
        return run_attention(arrays, attrs | {"terms": tuple(terms)}, TensorType((), dtype))

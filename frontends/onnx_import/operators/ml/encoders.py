"""The steps before and after a model: scaling, filling in, and encoding categories."""

from typing import Any

import numpy as np

from ....capture.builder import require
from ....capture.shaping import conform
from ....capture.tracer import Tracer, as_dim, lift
from ....numpy_api.searching import searchsorted
from ...node import Node
from ...values import Maps, Text
from ..shapes import pad_axis
from .scores import as_rows, class_labels, floats, ml_operator


@ml_operator("Scaler")
def scaler(node: Node, x: Any) -> Any:
    return ((x - floats(node, "offset")) * floats(node, "scale")).astype(np.float32)


@ml_operator("Normalizer")
def normalizer(node: Node, x: Any) -> Any:
    x = x.astype(np.float32)
    norm = {
        "MAX": lambda: np.max(x, -1, keepdims=True, initial=-np.inf),
        "L1": lambda: np.sum(abs(x), -1, keepdims=True),
        "L2": lambda: np.sqrt(np.sum(x * x, -1, keepdims=True)),
    }[node["norm"]]()
    return np.where(norm == 0, x, x / norm)


@ml_operator("Binarizer")
def binarizer(node: Node, x: Any) -> Any:
    return (x > node["threshold"]).astype(x.dtype)


@ml_operator("Imputer")
def imputer(node: Node, x: Any) -> Any:
    kind = "float" if x.dtype.kind == "f" else "int64"
    old, new = node[f"replaced_value_{kind}"], np.array(node[f"imputed_value_{kind}s"], x.dtype)
    return np.where(x != x if old != old else x == old, new, x)


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(node: Node, x: Any, columns: Any) -> Any:
    return np.take(x[None] if x.ndim == 1 else x, columns.reshape(-1), -1)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(node: Node, *inputs: Any) -> Any:
    rows = (as_rows(x).astype(np.float32) for x in inputs)
    pairs = zip(rows, node["inputdimensions"], strict=True)
    return np.concatenate([pad_axis(x, 1, 0, as_dim(n - x.shape[1])) for x, n in pairs], 1)


@ml_operator("ZipMap")
def zip_map(node: Node, x: Any) -> Any:
    rows, keys = as_rows(x), class_labels(node)
    return Maps(Tracer(conform(rows.value, (rows.value.shape[0], len(keys)), "its input")), keys)


def _array(node: Node, items: Any) -> tuple[Any, bool]:
    """`items` as numbers, and whether they were strings."""
    array = np.asarray(items).reshape(-1)
    if array.dtype.kind in "OU":
        return node.vocabulary.encode(np.asarray(items, object).reshape(-1).tolist()), True
    return (
        array.astype(np.float32) if isinstance(items, list) and array.dtype == float else array
    ), False


def _positions(node: Node, x: Any, keys: Any) -> Any:
    """Where each element is among `keys`, or else their number. The last of equal keys counts."""
    table, is_text = _array(node, keys)
    if is_text != isinstance(x, Text):
        raise ValueError("its keys and its input are not both strings or both numbers")
    order = np.argsort(table, kind="stable")
    at = searchsorted(table[order], x, "right") - 1
    nearest = lift(table[order])[at]
    found = (nearest == x) | ((nearest != nearest) & (x != x))
    return np.where(found, lift(order)[at], len(table))


def _mapped(node: Node, x: Any, keys: Any, values: Any, default: Any) -> Any:
    table, is_text = _array(node, values)
    if len(table) != np.size(keys):
        raise ValueError("it needs one value for each key")
    table = np.append(table, _array(node, default)[0].astype(table.dtype))
    result = lift(table)[_positions(node, x, keys)]
    return Text(result) if is_text else result


def _between_strings_and_integers(node: Node, x: Any, strings: Any, integers: Any) -> Any:
    if isinstance(x, Text):
        return _mapped(node, x, strings, integers, node["default_int64"])
    return _mapped(node, x, integers, strings, node["default_string"])


@ml_operator("CategoryMapper")
def category_mapper(node: Node, x: Any) -> Any:
    return _between_strings_and_integers(node, x, node["cats_strings"], node["cats_int64s"])


@ml_operator("LabelEncoder")
def label_encoder(node: Node, x: Any) -> Any:
    if node.opset < 2:
        strings = node["classes_strings"]
        return _between_strings_and_integers(node, x, strings, list(range(len(strings))))
    (keys,), (values,) = (
        [given for name, given in node.attributes.items() if name.startswith(side)]
        for side in ("keys_", "values_")
    )
    kind = {"f": "float", "i": "int64"}.get(np.asarray(values).dtype.kind, "string")
    return _mapped(node, x, keys, values, node.get("default_tensor", node[f"default_{kind}"]))


@ml_operator("OneHotEncoder")
def one_hot_encoder(node: Node, x: Any) -> Any:
    keys = node.get("cats_int64s") or node["cats_strings"]
    places = _positions(node, x if isinstance(x, Text) else x.astype(np.int64), keys)
    if not node["zeros"]:
        unknown = as_dim(np.any(places == len(keys)).astype(np.uint8))
        require(unknown, "==", "an input holds a category that the model does not know")
    return (places[..., None] == np.arange(len(keys))).astype(np.float32)

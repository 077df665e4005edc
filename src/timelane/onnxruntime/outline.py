"""What an ONNX file declares about itself. The numbers of the fields are those of onnx.proto."""

import io
from dataclasses import dataclass
from pathlib import Path

from ..support.platform.files import open_regular
from ..support.protobuf import Message
from .errors import InvalidProtobuf, NoSuchFile

ELEMENT_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
}
"""By ONNX's number for each: its name there, and in NumPy."""

_FIRST_IR_WITH_OVERRIDES = 4


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size is a number, a name, or None if the file gives neither."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers write their own sizes into it."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Outline:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    """The initializers that the graph lists as inputs too."""
    initializers: list[str]
    metadata: ModelMetadata


def read_outline(source: str | bytes) -> Outline:
    name = source if isinstance(source, str) else "the model in bytes"
    try:
        with open_regular(Path(source)) if isinstance(source, str) else io.BytesIO(source) as file:
            return _outline(Message(file))
    except OSError as error:
        raise NoSuchFile(f"cannot read {name}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidProtobuf(f"{name} is truncated, or is not an ONNX model: {error}") from None


def _outline(model: Message) -> Outline:
    if not model.has(7):
        raise ValueError("it holds no graph")
    graph = model.message(7)
    initializers = [tensor.text(8) for tensor in graph.messages(5)]
    initializers += [sparse.message(1).text(8) for sparse in graph.messages(15)]
    inputs, constants = list(map(_node_arg, graph.messages(11))), set(initializers)
    can_override = model.number(1) >= _FIRST_IR_WITH_OVERRIDES
    return Outline(
        inputs=[each for each in inputs if each.name not in constants],
        outputs=list(map(_node_arg, graph.messages(12))),
        overridable=[each for each in inputs if can_override and each.name in constants],
        initializers=initializers,
        metadata=ModelMetadata(
            producer_name=model.text(2),
            graph_name=graph.text(2),
            graph_description=graph.text(10),
            domain=model.text(4),
            description=model.text(6),
            version=model.number(5, default=2**63 - 1),
            custom_metadata_map={entry.text(1): entry.text(2) for entry in model.messages(14)},
        ),
    )


def _node_arg(value_info: Message) -> NodeArg:
    declared = value_info.message(2)
    dimensions = declared.message(1).message(2).messages(1)
    return NodeArg(value_info.text(1), _type_name(declared), tuple(map(_size, dimensions)))


def _size(dimension: Message) -> int | str | None:
    size = dimension.number(1, default=-1)
    return size if size >= 0 else dimension.text(2) or None


def _type_name(declared: Message) -> str:
    if declared.has(4):
        return f"seq({_type_name(declared.message(4).message(1))})"
    if declared.has(5):
        pairs = declared.message(5)
        return f"map({_element_name(pairs)},{_type_name(pairs.message(2))})"
    return f"tensor({_element_name(declared.message(1))})"


def _element_name(container: Message) -> str:
    return ELEMENT_TYPES.get(container.number(1), ("undefined",))[0]

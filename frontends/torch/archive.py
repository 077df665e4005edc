"""Makes a copy of a .pt2 file in which PyTorch finds nothing to run as code.

`torch.export.load` unpickles the example inputs and some weights, and loads compiled libraries. It
also evaluates the text of each size, and writes the graph's names into Python source.
"""

import ast
import contextlib
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from ...errors import CompileError

ADVICE = "It must be written by torch.export.save, of a version that this torch reads."

_GRAPH = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_HEADERS = ("archive_format", "archive_version", ".data/version", "byteorder")
_TENSOR_LISTS = {
    "data/weights/model_weights_config.json": re.compile(r"weight_\d+"),
    "data/constants/model_constants_config.json": re.compile(r"tensor_\d+"),
}
"""Each with the names of the plain tensors beside it."""

_WORD = re.compile(r"\w*")
_ATTRIBUTE = re.compile(r"[\w./+ -]*")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file\.|save\.|_print\.)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_\w+)"
    r"|torch\._?sym_\w+|math\.(trunc|floor|ceil)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|[lr]shift"
    r"|and_|or_|eq|ne|lt|le|gt|ge)"
)
_PATTERNS = {
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name"), _ATTRIBUTE),
    **dict.fromkeys(("fqn", "torch_version"), _ATTRIBUTE),
    **dict.fromkeys(("target", "as_operator"), _OPERATOR),
}
"""What a string may be, by its field. In any other field it must be one word."""
_ONLY_DATA = ("as_string", "as_strings", "guards_code")
"""PyTorch quotes the first two, and only Timelane reads the guards."""
_SIZE_FUNCTIONS = frozenset(
    (
        *("Integer", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Abs", "floor", "ceiling"),
        *("Equality", "Unequality", "GreaterThan", "LessThan", "And", "Or", "Not", "Identity"),
        *("StrictGreaterThan", "StrictLessThan", "FloorDiv", "CeilDiv", "CleanDiv", "Mod"),
        *("PythonMod", "CeilToInt", "FloorToInt", "TruncToInt", "RoundToInt", "TruncToFloat"),
        *("ToFloat", "IntTrueDiv", "FloatTrueDiv", "PowByNatural", "FloatPow"),
    )
)
_NAMED_CONSTANTS = ("true", "false", "oo")
_LITERALS = {"Symbol": _WORD, "Float": re.compile(r"[\d.e+-]+")}
"""The functions that take a string, which any other would evaluate."""


class _NeedsTrust(Exception):
    """The argument says what the file holds."""


@contextlib.contextmanager
def without_code(file: BinaryIO, name: str) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as copy:
        try:
            with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
                _copy_data(source, target)
        except _NeedsTrust as found:
            raise CompileError(
                f"{name} holds {found}, so loading it could run its author's code. If you trust "
                "the file, pass trusted=True, or --trusted on the command line"
            ) from None
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
            *(ValueError, LookupError, TypeError, AttributeError, SyntaxError),
        ) as error:
            raise CompileError(f"cannot read {name}: {error!r}. {ADVICE}") from None
        copy.seek(0)
        yield copy


def _copy_data(source: zipfile.ZipFile, target: zipfile.ZipFile) -> None:
    """PyTorch is given only what was checked here, so it cannot read the archive another way."""
    entries = {each.filename.partition("/")[2]: each for each in source.infolist()}
    if "serialized_exported_program.json" in source.namelist() or (
        _GRAPH in entries and not entries.keys() >= _TENSOR_LISTS.keys()
    ):
        raise _NeedsTrust("its weights as pickles, as older versions of PyTorch wrote them")
    graph = _checked(json.loads(source.read(entries[_GRAPH])), "")
    target.writestr(f"archive/{_GRAPH}", json.dumps(graph))
    target.writestr(f"archive/{_EXAMPLES}", b"")
    plain = {header: None for header in _HEADERS if header in entries}
    for path, pattern in _TENSOR_LISTS.items():
        tensors = json.loads(source.read(entries[path]))["config"]
        for label, tensor in tensors.items():
            if tensor["use_pickle"] or not pattern.fullmatch(tensor["path_name"]):
                raise _NeedsTrust(f"{label!r} as a pickle")
            _check_text(label, "fqn")
            plain[f"{path.rpartition('/')[0]}/{tensor['path_name']}"] = None
        checked = {label: _checked(tensor, "") for label, tensor in tensors.items()}
        target.writestr(f"archive/{path}", json.dumps({"config": checked}))
    for path in plain:
        with (
            source.open(entries[path]) as reader,
            target.open(f"archive/{path}", "w", force_zip64=True) as writer,
        ):
            shutil.copyfileobj(reader, writer)


def _checked(item: Any, field: str) -> Any:
    """A part of the JSON, less the exporter's notes, some of which name functions to look up."""
    if field == "metadata":
        return {}
    if isinstance(item, dict):
        return {key: _checked(value, key) for key, value in item.items()}
    if isinstance(item, list):
        return [_checked(each, field) for each in item]
    if isinstance(item, str) and field not in _ONLY_DATA:
        _check_text(item, field)
    return item


def _check_text(text: str, field: str) -> None:
    if field == "expr_str":
        is_data = _is_size(ast.parse(text, mode="eval").body)
    elif field in ("in_spec", "out_spec"):
        is_data = _is_plain_nest(json.loads(text)[1])
    else:
        is_data = _PATTERNS.get(field, _WORD).fullmatch(text) is not None
    if not is_data:
        raise _NeedsTrust(f"the {field} {text[:100]!r}, which is not known to be plain data")


def _is_size(node: ast.expr) -> bool:
    match node:
        case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return True
        case ast.Name(name):
            return name in _NAMED_CONSTANTS
        case ast.Call(ast.Name(name), [ast.Constant(str(text))], options) if name in _LITERALS:
            plain = all(each.arg and _is_size(each.value) for each in options)
            return plain and _LITERALS[name].fullmatch(text) is not None
        case ast.Call(ast.Name(name), arguments, []):
            return name in _SIZE_FUNCTIONS and all(map(_is_size, arguments))
    return False


def _is_plain_nest(tree: dict[str, Any]) -> bool:
    """PyTorch writes a nest's keys into source. A dict in their place names a module to import."""
    context = tree["context"]
    with contextlib.suppress(json.JSONDecodeError, TypeError):  # A named tuple's is its name.
        context = json.loads(context)
    keys = context if isinstance(context, list) else [context]
    return all(
        key is None or isinstance(key, int) or (isinstance(key, str) and _ATTRIBUTE.fullmatch(key))
        for key in keys
    ) and all(map(_is_plain_nest, tree["children_spec"]))

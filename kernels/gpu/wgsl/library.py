"""The functions in this folder's .wgsl files, of which a shader gets those that it calls.

A line "// for f32 f64" gives the types of the functions after it. Each is made once for every such
type, with that in the place of `T`, and with the type's own values for the words in capitals.
"""

import functools
import re
from importlib import resources

_PLACEHOLDERS = {
    "bool": {},
    **{kind: {"WIDTH": kind[1:]} for kind in ("i32", "u32", "i64", "u64")},
    "f32": {
        "WIDTH": "32",
        "I": "i32",
        "U": "u32",
        "SIGN": "0x80000000u",
        "EXPONENT": "0x7f800000u",
        "FRACTION": "23u",
        "BIAS": "127",
        "SERIES_TERMS": "7",
        "SINE_TERMS": "5",
    },
    "f64": {
        "WIDTH": "64",
        "I": "i64",
        "U": "u64",
        "SIGN": "0x8000000000000000lu",
        "EXPONENT": "0x7ff0000000000000lu",
        "FRACTION": "52u",
        "BIAS": "1023",
        "SERIES_TERMS": "13",
        "SINE_TERMS": "8",
    },
}
_PLACEHOLDER = re.compile(r"(?<=_)[TU]\b|\b[A-Z][A-Z_]*\b")
_CALL = re.compile(rf"\b(\w+_(?:{'|'.join(_PLACEHOLDERS)}))\(")


@functools.cache
def _functions() -> dict[str, str]:
    functions = {}
    for file in ("integers.wgsl", "floats.wgsl"):
        text = resources.files(__package__).joinpath(file).read_text("utf-8")
        for section in text.split("\n// for ")[1:]:
            kinds, _, code = section.partition("\n")
            for kind in kinds.split():
                for body in _for_type(re.sub(r" *//.*\n", "", code), kind).split("fn ")[1:]:
                    functions[body.partition("(")[0]] = f"fn {body.rstrip()}"
    return functions


def _for_type(code: str, kind: str) -> str:
    words = {"T": kind, **_PLACEHOLDERS[kind]}
    return _PLACEHOLDER.sub(lambda match: words[match[0]], code)


def with_functions(code: str) -> str:
    """`code`, followed by all that it calls."""
    found: dict[str, str] = {}
    unread = [code]
    while unread:
        for name in _CALL.findall(unread.pop()):
            if name not in found:
                found[name] = _functions()[name]
                unread.append(found[name])
    return "\n".join([code, *found.values()])

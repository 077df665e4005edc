"""Where generated code finds the functions of the C library."""

import ctypes
import functools
import sys

_MATH = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf exp2 expm1 floor fmod log10 log1p
    log2 nextafter pow rint sin sinh tan trunc
"""


@functools.cache
def pinned_symbols() -> dict[str, int]:
    """The addresses of those that a search of the process would miss, or might get wrong.

    A Windows process has several C libraries, of which only the universal one follows C99.
    """
    if sys.platform != "win32":
        return {}
    names = [
        "malloc",
        "free",
        "hypot",
        *(name + end for name in _MATH.split() for end in ("", "f")),
    ]
    exported_as = {name: name for name in names} | {"hypotf": "_hypotf"}
    library = ctypes.CDLL("ucrtbase")
    return {
        name: ctypes.cast(library[own], ctypes.c_void_p).value or 0
        for name, own in exported_as.items()
    }

"""From an executable to LLVM assembly, and on to a loaded kernel."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from ..scheduler import dims
from ..scheduler.indexing import find
from ..scheduler.ir import DType, Function, Op
from ..scheduler.ops import ALONG_AXIS
from ..scheduler.printer import Printer
from .assembly import Code, Register
from .elements import Elements
from .loops import write_loops
from .matmul import Matmul
from .ordering import write_along_axis
from .target import Library, Target, host, machine_code
from .tiles import write_multiply

MAX_LOADED = 512
"""How many kernels stay loaded for later modules to share, beyond those that modules hold."""

_loaded: OrderedDict[str, Library] = OrderedDict()
_loaded_lock = threading.Lock()


def packed_matmul(executable: Function) -> Op | None:
    op = find(executable.body, "matmul")
    return op if op is not None and op.attrs.get("packed") else None


def write_kernel(executable: Function, target: Target) -> str:
    code, body = Code(), executable.body

    def elements_of(frame: Register) -> Elements:
        return Elements(code, executable, target.lanes, frame, arguments, scratch)

    with code.function("units", 2) as (frame, arguments):
        scratch = code.constant(0)
        units = dims.product(executable.attrs["workgroups"])
        if (packed := packed_matmul(executable)) is not None:
            units = dims.product(packed.result.shape[:-1])
        code.give(elements_of(frame).number(units))
    with code.function("run", 7) as (frames, starts, first, stop, column, arguments, scratch):
        if packed is not None:
            matmul = Matmul(code, executable, target, arguments, scratch)
            matmul.write_packed(elements_of, frames, starts, first, stop, column)
        else:
            elements, unit = elements_of(frames[0]), first - starts[0]
            if find(body, "matmul"):
                Matmul(code, executable, target, arguments, scratch).write_batched(elements, unit)
            elif find(body, *ALONG_AXIS):
                write_along_axis(elements, executable, unit)
            else:
                write_loops(elements, executable, unit)
    return code.text()


def load(key: str, write: Callable[[Target], str], exports: Sequence[str]) -> Library:
    """The library that `write` makes for this CPU. `key` must determine what that is."""
    with _loaded_lock:
        library = _loaded.pop(key, None)
    if library is None:
        library = Library(machine_code(write(host()), host()), exports)
    with _loaded_lock:
        _loaded[key] = library
        evicted = [_loaded.popitem(last=False) for _ in range(len(_loaded) - MAX_LOADED)]
    del evicted
    return library


def load_kernel(executable: Function) -> Library:
    unnamed = Function("kernel", executable.kind, executable.body, executable.attrs)
    key = Printer(locations=False).function(unnamed)
    return load(key, functools.partial(write_kernel, executable), ("units", "run"))


def load_multiply(dtype: DType) -> Library:
    return load(f"multiply {dtype}", functools.partial(write_multiply, dtype), ("multiply",))

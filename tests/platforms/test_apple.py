"""macOS, as far as it can be checked anywhere: its code is compiled and linked, but not run."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from helpers.every_kernel import CASES, reference_of
from helpers.systems import WINDOWS
from timelane.kernels.codegen import libraries
from timelane.kernels.codegen.arithmetic import apply, kind_of
from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.compiler import machine_code
from timelane.kernels.codegen.levels import native
from timelane.kernels.codegen.linking import Library
from timelane.kernels.codegen.system import system_of
from timelane.kernels.codegen.target import Target
from timelane.kernels.cpu.executor import building
from timelane.kernels.cpu.executor.dispatcher import write_dispatcher
from timelane.kernels.cpu.executor.tables import Lane, Pool
from timelane.scheduler.ir.elementwise import ELEMENTWISE

M1 = Target("arm64-apple-darwin23.0.0", "apple-m1", "+neon,+lse,+dotprod,-i8mm")
M2 = Target("arm64-apple-darwin23.0.0", "apple-m2", "+neon,+lse,+dotprod,+i8mm")

# From the manual pages and the headers of Apple's libSystem, for 64 bits.
MATH = """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf exp2 expm1 fmod hypot log10 log1p log2
    nextafter pow sin sinh tan
""".split()  # noqa: SIM905
SIGNATURES = {
    "pthread_mutex_init": ("int", "pointer", "pointer"),
    "pthread_mutex_lock": ("int", "pointer"),
    "pthread_mutex_unlock": ("int", "pointer"),
    "pthread_cond_init": ("int", "pointer", "pointer"),
    "pthread_cond_wait": ("int", "pointer", "pointer"),
    "pthread_cond_signal": ("int", "pointer"),
    "pthread_cond_broadcast": ("int", "pointer"),
    "sched_yield": ("int",),
    "clock_gettime": ("int", "int", "pointer"),
    "malloc": ("pointer", "size_t"),
    "free": ("void", "pointer"),
}
SYMBOLS = {*SIGNATURES, *MATH, *(f"{name}f" for name in MATH), "bzero", "memcpy", "memset"}
SIZES = {"int": 4, "pointer": 8, "size_t": 8, "void": 0}
PTHREAD_MUTEX_T, PTHREAD_COND_T = 8 + 56, 8 + 40
"""In <sys/_pthread/_pthread_types.h>, each is a long and so many opaque bytes."""
TIMESPEC = {"tv_sec": 0, "tv_nsec": 8, "size": 16}
CLOCK_UPTIME_RAW = 8
"""In <time.h>. It is the clock of `mach_absolute_time`, which Python reads."""


def link(sources, target, symbols):
    """Link Mach-O files as on a Mac, in a process that has only `symbols`."""
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    mark = "" if native().is_apple else "_"  # What a Mac puts in front of each name.
    every = {source.key: source for source in libraries._with_imports(sources)}
    made = zip(every, libraries.images(list(every.values()), target), strict=True)
    for number, (key, (_, image, *_)) in enumerate(made):
        assert image.startswith((0xFEEDFACF).to_bytes(4, "little"))
        builder = llvm.JITLibraryBuilder().add_object_img(image)
        for name in (*symbols, *(name for each in every[key].imports for name in each.exports)):
            builder.import_symbol(mark + name, 1 << 44)  # Too far for a plain branch.
        for name in every[key].exports:
            builder.export_symbol(mark + name)
        builder.link(linker, str(number))


links_here = pytest.mark.skipif(WINDOWS, reason="LLVM has no linker for Mach-O there")


@links_here
@pytest.mark.parametrize(
    "target", [M2, pytest.param(M1, marks=pytest.mark.models)], ids=["M2", "M1"]
)
def test_the_dispatcher_and_every_kind_of_kernel_need_only_apples_symbols(target):
    programs = (reference_of(name)[0] for name in CASES)
    kernels = [
        each for program in programs for each in building.sources_of(program, target).values()
    ]
    link([building.DISPATCHER, *kernels], target, SYMBOLS)


@links_here
def test_a_symbol_that_is_not_listed_fails_the_link():
    with pytest.raises(RuntimeError, match="Failed to materialize"):
        link([building.DISPATCHER], M2, SYMBOLS - {"sched_yield"})


def test_the_dispatcher_passes_what_apples_functions_take():
    sizes = {"void": 0, "i32": 4, "i64": 8, "ptr": 8}
    declared = {
        name: [sizes[kind] for kind in (result, *re.findall(r"\w+", parameters))]
        for result, name, parameters in re.findall(
            r"declare (\w+) @(\w+)\((.*)\)", write_dispatcher(M1)
        )
    }
    assert declared == {name: [SIZES[kind] for kind in kinds] for name, kinds in SIGNATURES.items()}


def test_there_is_room_for_apples_locks():
    places = [8 * slot for slot in (Pool.MUTEX, Pool.LAUNCHES_DONE, Pool.RUN_QUEUES)]
    assert 8 * (Lane.WORDS - Lane.CONDITION) >= PTHREAD_COND_T
    for number, size in enumerate((PTHREAD_MUTEX_T, PTHREAD_COND_T)):
        assert places[number] + size <= places[number + 1]


def test_the_clock_is_pythons_and_is_read_as_apple_lays_it_out():
    code = Code()
    with code.function("now", 0):
        code.give(system_of(code, M1).now())
    stand_in = f"""
        define i32 @clock_gettime(i32 %clock, i64 %address) {{
            %start = inttoptr i64 %address to ptr
            %seconds = getelementptr i8, ptr %start, i64 {TIMESPEC["tv_sec"]}
            %nanoseconds = getelementptr i8, ptr %start, i64 {TIMESPEC["tv_nsec"]}
            %wide = sext i32 %clock to i64
            store i64 %wide, ptr %seconds
            store i64 123, ptr %nanoseconds
            ret i32 0
        }}"""
    text = re.sub(r"declare .*@clock_gettime.*", stand_in, code.text())
    assert f"alloca [{TIMESPEC['size'] // 8} x i64]" in text
    library = Library(machine_code(text, native()), ["now"], [])
    now = ctypes.CFUNCTYPE(ctypes.c_int64)(library.addresses["now"])
    assert now() == CLOCK_UPTIME_RAW * 10**9 + 123


def test_every_function_that_kernels_can_call_is_apples():
    called = set()
    for name, op in ELEMENTWISE.items():
        for dtype in map(np.dtype, ("f4", "f8") if "f" in op.kinds else ()):
            code = Code()
            with code.function("f", 1) as (address,):
                apply(name, dtype, [address.load(kind_of(dtype), 4)] * op.arity)
            called.update(re.findall(r"declare .* @(\w+)\(", code.text()))
    assert "hypotf" in called and called <= SYMBOLS

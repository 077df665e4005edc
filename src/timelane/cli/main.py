"""The commands, their options, and how they end."""

import contextlib
import functools
import importlib.metadata
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from typer import Argument, Option

from ..errors import Error, InputError
from ..frontends.carry import Carry
from ..kernels.cpu.passes import CPU_LOWERING
from ..profiling.session import trace
from ..runtime.devices import Device
from ..runtime.loading import compile
from ..runtime.module import Module
from ..scheduler.ir.program import PRECISIONS
from ..scheduler.opt import pass_names, run_passes
from ..support.platform.files import is_broken_pipe
from ..support.progress import report
from ..support.terminal import showing
from . import arrays, shipping, summary
from .bench import MAX_CALLERS, print_dispatches, print_latencies, write_trace
from .display import note, printable, show_bytes, show_type
from .options import (
    Adapter,
    Favour,
    Fill,
    FunctionName,
    Inputs,
    Kind,
    Lanes,
    Model,
    Precision,
    Seed,
    Shapes,
    Sizes,
    TracePath,
    Trusted,
)
from .picture import draw
from .plan import Plan
from .precisions import print_precisions
from .serve import serve

app = typer.Typer(
    name="timelane",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"timelane {importlib.metadata.version('timelane')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve, run, save, inspect and measure ONNX models and saved Timelane modules."""


@contextlib.contextmanager
def _loaded(
    model: str, kind: Kind, adapter: str | None, lanes: int | None, **options: Any
) -> Iterator[Module]:
    with Device(kind, lanes, adapter=adapter) as device:
        with showing("loading the model"):
            module = compile(model, device=device, **options)
        yield module


def _function_of(module: Module, function: str | None) -> str:
    try:
        return module.loaded.entry(function or None).name
    except InputError:
        names = ", ".join(module.loaded.compiled.entries)
        raise InputError(f"choose a function with --function: {names}") from None


def _check_folders(*paths: Path | None) -> None:
    """Refuse now what would otherwise fail after all the work."""
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")


app.command()(serve)


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the results to this .npz or .npy file."),
    ] = None,
    size: Sizes = None,
    shape: Shapes = None,
    fill: Fill = False,
    seed: Seed = 0,
    function: FunctionName = None,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up on the call after this long.")
    ] = None,
    trace_path: TracePath = None,
    device: Kind = "cpu",
    adapter: Adapter = None,
    lanes: Lanes = None,
    precision: Precision = None,
    favour: Favour = "concurrency",
    trusted: Trusted = False,
) -> None:
    """Call a model once, and show or save its results."""
    _check_folders(output, trace_path)
    with _loaded(
        model, device, adapter, lanes, precision=precision, favour=favour, trusted=trusted
    ) as module:
        name = _function_of(module, function)
        signature = module.loaded.entry(name).signature
        names = signature.output_names
        if output is not None:
            arrays.check_output_path(output, names)
        sizes = arrays.parse_sizes(signature.inputs, size or (), shape or ())
        given, guessed = arrays.gather_inputs(signature, inputs or (), sizes, fill, seed)
        tracing = trace(trace_path) if trace_path else contextlib.nullcontext()
        with showing("running"), tracing, arrays.blaming(guessed):
            returned = module(*given, function=name, timeout=timeout)
    results = dict(zip(names, [returned] if len(names) == 1 else returned or (), strict=True))
    results = {label: arrays.plain(result) for label, result in results.items()}
    if output is not None:
        arrays.write_outputs(output, results)
    for label, result in results.items():
        print(f"{printable(label)}: {show_type(result.dtype, result.shape)}")
        if output is None:
            print(np.array2string(result, 100, threshold=100))


@app.command("compile")
def compile_model(
    model: Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Where to save.", show_default="MODEL's name with .tlm"),
    ] = None,
    cache: Annotated[
        Path | None,
        Option(metavar="DIR", help="Fill this cache, which every user may read, for shipping."),
    ] = None,
    cpus: Annotated[
        list[str] | None,
        Option(
            "--cpu",
            metavar="LEVEL",
            help="With --cache: a level such as x86-64-v3 or armv8-dotprod. Repeatable.",
            show_default="native",
        ),
    ] = None,
    carry: Annotated[
        list[str] | None,
        Option(metavar="INPUT=OUTPUT", help="An output that feeds the next call, or auto."),
    ] = None,
    precision: Precision = None,
    favour: Favour = "concurrency",
    trusted: Trusted = False,
) -> None:
    """Save a model as one .tlm file, and put its kernels in a cache."""
    if cpus and cache is None:
        raise InputError("--cpu needs --cache: it would slow down this user's own cache")
    pairs = dict(pair.partition("=")[::2] for pair in carry or ())
    target = output or Path(f"{Path(model).stem}.tlm")
    _check_folders(target)
    if target.exists() and os.path.exists(model) and target.samefile(model):
        raise InputError(f"{target} is the model itself: choose another file with --output")
    shipping.check_levels(cpus or ())
    with (
        contextlib.nullcontext() if cache is None else shipping.public_cache(cache),
        # It has the CPU's schedule, and compiles no kernels.
        Device("cpu" if cache is None else "reference") as device,
        showing("loading the model"),
    ):
        wanted: Carry = "auto" if carry == ["auto"] else pairs
        load = functools.partial(compile, device=device, favour=favour)
        module = load(model, precision=precision, carry=wanted, trusted=trusted)
        report("saving")
        module.save(target)
        if cache is not None:
            # The file may be loaded with its precision named, or without.
            for each in (module, load(target), load(target, precision=module.precision)):
                shipping.compile_for(each, cpus or ["native"])
    print(f"{printable(str(target))}: {show_bytes(target.stat().st_size)}")


@app.command()
def inspect(
    model: Model,
    ir: Annotated[
        Literal["input", "flow", "stream", "hal", "vm"] | None,
        Option(help="Print only the program, at this stage."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    picture: Annotated[
        Path | None,
        Option("--schedule", metavar="OUT.svg", help="Draw the regions, waves and slab layout."),
    ] = None,
    size: Sizes = None,
    shape: Shapes = None,
    function: FunctionName = None,
    precision: Precision = None,
    favour: Favour = "concurrency",
    trusted: Trusted = False,
) -> None:
    """Show a model's inputs, outputs, memory and fallback ops, its IR, or its schedule."""
    _check_folders(picture)
    if as_json and ir is not None:
        raise typer.BadParameter("the IR is text, so choose it or --json", param_hint="'--ir'")
    if picture is not None and picture.suffix.lower() != ".svg":
        raise InputError(f"--schedule writes SVG, so its file must end in .svg, but got {picture}")
    # The reference device has the same schedule, and needs no kernels compiled.
    options = {"precision": precision, "favour": favour, "trusted": trusted}
    with _loaded(model, "reference", None, 1, **options) as module, showing("scheduling"):
        compiled = module.loaded.compiled
        names = [_function_of(module, function)] if function or picture else list(compiled.entries)
        signatures = {name: compiled.entries[name].signature for name in names}
        text = None if ir is None else module.ir(ir)
        program = compiled.artifacts.scheduled
    specs = {label: spec for each in signatures.values() for label, spec in each.inputs.items()}
    chosen = arrays.parse_sizes(specs, size or (), shape or ())
    described = summary.describe_module(compiled.artifacts.source)
    for name, signature in signatures.items():
        sizes = arrays.complete_sizes(signature.inputs, chosen)
        plan = Plan(program, name, sizes)
        described["functions"][name] = summary.describe_function(signature, plan, sizes)
        if picture is not None:
            title = f"{name} in {model if model.startswith('hf:') else Path(model).name}"
            picture.write_text(draw(plan, title, summary.conditions(sizes, plan.assumed)), "utf-8")
    if text is not None:
        sys.stdout.write(text)
    elif as_json:
        print(json.dumps(described, indent=2))
    else:
        summary.print_summary(described)


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    concurrency: Annotated[
        str, Option("--concurrency", "-c", metavar="N,N,...", help="How many callers at once.")
    ] = "1,4,16",
    seconds: Annotated[float, Option(min=0, max=86400, help="How long to measure each.")] = 2,
    top: Annotated[int, Option(min=0, help="How many of the slowest dispatches to list.")] = 15,
    trace_path: TracePath = None,
    size: Sizes = None,
    shape: Shapes = None,
    fill: Fill = False,
    seed: Seed = 0,
    function: FunctionName = None,
    device: Kind = "cpu",
    adapter: Adapter = None,
    lanes: Lanes = None,
    precision: Annotated[
        Literal["highest", "high", "medium", "low", "all"] | None,
        Option(help="A level, or all: each one's speed, and its error against float32."),
    ] = None,
    favour: Favour = "concurrency",
    trusted: Trusted = False,
) -> None:
    """Measure latency and throughput by concurrency, and the time of each dispatch."""
    levels = [int(n) if n.strip().isdecimal() else 0 for n in concurrency.split(",")]
    if not all(1 <= level <= MAX_CALLERS for level in levels):
        problem = f"it takes numbers from 1 to {MAX_CALLERS}, such as 1,4,16"
        raise typer.BadParameter(problem, param_hint="'--concurrency'")
    if math.isnan(seconds):
        raise typer.BadParameter("it must be a number", param_hint="'--seconds'")
    if precision == "all" and trace_path is not None:
        raise typer.BadParameter("a trace is of one level", param_hint="'--precision'")
    _check_folders(trace_path)
    # With one seed, a model that draws random numbers draws the same at every level.
    options: dict[str, Any] = {"favour": favour, "trusted": trusted}
    options |= (
        {"precision": "highest", "seed": 0} if precision == "all" else {"precision": precision}
    )
    with _loaded(model, device, adapter, lanes, **options) as module:
        name = _function_of(module, function)
        signature = module.loaded.entry(name).signature
        sizes = arrays.parse_sizes(signature.inputs, size or (), shape or ())
        given, guessed = arrays.gather_inputs(signature, inputs or (), sizes, fill, seed)
        if guessed:
            with arrays.blaming(guessed):
                module.instance()(*given, function=name)
        if precision == "all":
            modules = [module]
            for level in PRECISIONS[1:]:
                options["precision"] = level
                with showing(f"loading the model at {level} precision"):
                    modules.append(compile(model, device=module.device, **options))
            print_precisions(modules, given, name, levels, seconds)
            return
        invoke = functools.partial(module.invoke, *given, function=name)
        print_latencies(invoke, levels, seconds)
        if top:
            print_dispatches(invoke, seconds, top)
        if trace_path is not None:
            write_trace(invoke, max(levels), seconds, trace_path)


@app.command(epilog=f"The passes, in the order they run: {', '.join(pass_names(CPU_LOWERING))}.")
def opt(
    file: Annotated[str, Argument(metavar="FILE", help="IR as text, or - for standard input.")],
    passes: Annotated[
        list[str] | None,
        Option("--passes", "-p", metavar="A,B,...", help="The passes to run, in order."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write to this file, and print nothing.")
    ] = None,
    favour: Favour = "concurrency",
) -> None:
    """Check IR in its text form, run passes on it, and print the result."""
    source = "<stdin>" if file == "-" else file
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise InputError(f"{source}:{line}:{column}: this is not UTF-8 text") from None
    names = [name for group in passes or () for name in group.replace(",", " ").split()]
    result = run_passes(text, names, CPU_LOWERING, source, favour)
    if not result.strip():
        raise InputError(f"{source}:1:1: there is no program here")
    if output is None:
        sys.stdout.write(result)
    else:
        output.write_text(result, "utf-8")


def _fail(message: str, status: int = 1) -> int:
    note(f"timelane: error: {' '.join(message.splitlines())}")
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if the work failed, 2 for bad usage, and 130 after Ctrl-C."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no code for most names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"timelane: warning: {message}")
            status = app(given or ["--help"], "timelane", standalone_mode=False)
        sys.stdout.flush()
        return status or 0 if given else 2
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)", error.exit_code)
    except (Error, TimeoutError) as error:
        return _fail(" ".join([str(error), *_hints(error)]))
    except MemoryError as error:
        return _fail(f"there is not enough memory. {error}".strip())
    except OSError as error:
        if is_broken_pipe(error):
            # Python would try to write the rest again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141  # What a shell reports after SIGPIPE.
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}")


def _hints(error: BaseException) -> list[str]:
    """The notes of an error, without any that quote a log or a traceback."""
    return [text for text in getattr(error, "__notes__", ()) if "\n" not in text]

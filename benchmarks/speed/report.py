"""Results as Markdown tables and as a chart."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from .contest import OURS, Result
from .machine import Machine
from .peers import PLAIN
from .precisions import DYNAMIC, LEVELS, OPENVINO, cell, mean, ratio

DOCS = Path(__file__).parents[2] / "docs"
PACKAGES = ("numpy", "llvmlite", "onnxruntime", "openvino", "iree-base-runtime")


def _rate(result: Result, name: str) -> str:
    rate = result.items / result.median(name)
    return f"{rate:,.{0 if rate >= 100 else 1}f} ±{result.spread(name):.0%}"


def _share(result: Result, machine: Machine) -> str:
    """Of the limit that the work comes closest to."""
    seconds = result.median(OURS)
    shares = {
        "FMA": result.operations / seconds / machine.operations,
        "memory": result.traffic / seconds / machine.bandwidth,
    }
    limit = max(shares, key=shares.get)
    return f"{shares[limit]:.0%} of {limit}" if shares[limit] else "bound by Python"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _versions() -> str:
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)


def _who(callers: int) -> str:
    return "one caller" if callers == 1 else f"{callers} callers"


def _summary(results: Sequence[Result]) -> str:
    """Geometric means, over the float32 models that are not tiny."""
    figures = {
        "float32 against the best float32 peer": (None, lambda each: each.ratio),
        "The default against OpenVINO's default": (
            OPENVINO,
            lambda r: r.ratio / ratio(r, OPENVINO),
        ),
        '`"high"` against the best float32 peer': (None, lambda each: ratio(each, "high")),
        '`"medium"` against the same': (None, lambda each: ratio(each, "medium")),
        '`"low"` against the same, on transformers': (DYNAMIC, lambda each: ratio(each, "low")),
        '`"high"` against OpenVINO\'s default': (
            OPENVINO,
            lambda r: ratio(r, "high") / ratio(r, OPENVINO),
        ),
        '`"low"` against onnxruntime\'s int8': (
            DYNAMIC,
            lambda r: ratio(r, "low") / ratio(r, DYNAMIC),
        ),
    }
    callers, rows = dict.fromkeys(each.callers for each in results), []
    for title, (needed, figure) in figures.items():
        counted = [each for each in results if each.in_mean and needed in (None, *each.narrow)]
        if counted:
            means = (mean([each for each in counted if each.callers == n], figure) for n in callers)
            worst = min(counted, key=figure)
            rows.append((title, *means, f"{figure(worst):.2f}x: {worst.work}"))
    return _table(("Geometric mean", *(_who(n).capitalize() for n in callers), "Worst row"), rows)


def _models(results: Sequence[Result]) -> str:
    kinds = (*LEVELS, OPENVINO, DYNAMIC)
    heads = ("Model", "Callers", "Timelane, calls a second", "Best float32 peer", "highest", *kinds)
    rows = [
        (
            *(each.work, str(each.callers), _rate(each, OURS)),
            *(f"{_rate(each, each.best_peer)}: {each.best_peer}", f"**{each.ratio:.2f}x**"),
            *(cell(each, kind) for kind in kinds),
        )
        for each in results
    ]
    return _table(heads, rows)


def tables(results: Sequence[Result], machine: Machine) -> str:
    heads = ("Work", "Per second", "Timelane", "Best peer", "Ratio", "high", "Share of limit")
    speed = [
        (
            *(each.work, each.unit, _rate(each, OURS)),
            f"{_rate(each, each.best_peer)}: {each.best_peer}",
            f"**{each.ratio:.2f}x**",
            cell(each, "high"),
            _share(each, machine),
        )
        for each in results
        if not each.callers
    ]
    delays = [
        (
            *(each.work, name, _rate(each, name)),
            *(f"{1000 * each.median(name, figure):.1f}" for figure in ("latency", "lag")),
        )
        for each in results
        if not each.callers and PLAIN in each.turns and each.turns[OURS][0].lag is not None
        for name in dict.fromkeys((OURS, each.best_peer, PLAIN))
    ]
    hardware = (
        f"{machine.cpu}, {machine.cores} cores, {machine.vector_bits}-bit vectors. Measured limits:"
        f" {machine.operations / 1e9:.0f} GFLOP/s of float32 FMA and"
        f" {machine.bandwidth / 1e9:.1f} GB/s from memory.\n"
        f"Python {platform.python_version()}, {_versions()}."
    )
    parts = [hardware]
    if models := [each for each in results if each.callers]:
        parts += [_summary(models), _models(models)]
    if speed:
        parts.append(_table(heads, speed))
    if delays:
        heads = ("Work", "Contender", "Per second", "p99 latency, ms", "p99 loop lag, ms")
        parts.append(_table(heads, delays))
    return "\n\n".join(parts)


def publish(text: str, results: Sequence[Result]) -> None:
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"{text}\n", page.read_text()))
    _draw(results, DOCS / "images" / "speed.svg")


def _draw(results: Sequence[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((8, 0.22 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    works = [f"{r.work}, {_who(r.callers)}" if r.callers else r.work for r in results]
    ratios = [each.ratio for each in results]
    colours = ["#2a7ab0" if gain >= 1 else "#c2452d" for gain in ratios]
    high = [ratio(each, "high") - 1 if "high" in each.narrow else 0 for each in results]
    axes.barh(works, high, left=1, color="#a9cfe8", label='precision="high"')
    axes.legend(loc="upper right")
    axes.barh(works, [gain - 1 for gain in ratios], left=1, color=colours)
    for work, gain in zip(works, ratios, strict=True):
        axes.text(1.01, work, f"{gain:.2f}x", va="center", transform=axes.get_yaxis_transform())
    ticks = (0.5, 1, 2, 4, 8, 16)
    axes.set(xscale="log", xlabel="Timelane's speed as a multiple of the best peer's")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(y=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "timelane"}):
        figure.savefig(path, metadata={"Date": None})

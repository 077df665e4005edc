"""Results as Markdown tables and as a chart."""

import platform
import re
import statistics
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from .contest import OURS, Result
from .machine import Machine
from .peers import PLAIN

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
    lines = []
    for callers in dict.fromkeys(each.callers for each in results):
        rows = [each for each in results if each.callers == callers]
        mean = statistics.geometric_mean(each.ratio for each in rows)
        worst, losses = min(rows, key=lambda each: each.ratio), sum(r.ratio < 1 for r in rows)
        lines.append(
            f"- With {_who(callers)}, the geometric mean is **{mean:.2f}x** the best peer's speed."
            f" Timelane is slower on {losses} of {len(rows)} models.\n"
            f"  The worst is **{worst.ratio:.2f}x**: {worst.work}."
        )
    return "\n".join(lines)


def _models(results: Sequence[Result]) -> str:
    heads = ("Model", "Callers", "Timelane, calls a second", "Best peer", "Ratio")
    rows = [
        (
            *(each.work, str(each.callers), _rate(each, OURS)),
            *(f"{_rate(each, each.best_peer)}: {each.best_peer}", f"**{each.ratio:.2f}x**"),
        )
        for each in results
    ]
    return _table(heads, rows)


def tables(results: Sequence[Result], machine: Machine) -> str:
    heads = ("Work", "Per second", "Timelane", "Best peer", "Ratio", "Share of limit")
    speed = [
        (
            *(each.work, each.unit, _rate(each, OURS)),
            f"{_rate(each, each.best_peer)}: {each.best_peer}",
            f"**{each.ratio:.2f}x**",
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
    colours = ["#2a7ab0" if ratio >= 1 else "#c2452d" for ratio in ratios]
    axes.barh(works, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for work, ratio in zip(works, ratios, strict=True):
        axes.text(1.01, work, f"{ratio:.2f}x", va="center", transform=axes.get_yaxis_transform())
    ticks = (0.5, 1, 2, 4, 8, 16)
    axes.set(xscale="log", xlabel="Timelane's speed as a multiple of the best peer's")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(y=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "timelane"}):
        figure.savefig(path, metadata={"Date": None})

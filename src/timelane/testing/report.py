"""The error that `explore` raises."""

import linecache
from pathlib import Path

from .search import Finding
from .shrinking import first_leaf, raised_at, root_of
from .story import draw, tell
from .strategies import Fault
from .trial import Failure


class SeedFailed(AssertionError):
    """A test failed under `explore`."""

    seed: int


def report(finding: Finding, page: Path | None) -> SeedFailed:
    seed, found, shrunk = finding.seed, finding.found, finding.shrunk
    shown = shrunk or found
    lines = [f"failed with seed {seed} (replay it with seeds=[{seed}]): {_words(found.error)}"]
    lines += [f"Also, {each}." for each in found.others[:3]]
    lines += ["", _heading(found, shrunk), *tell(shown.history), *_raising(shown.error)]
    ending = _words(shown.error).partition("\n")[0]
    if found.influences is not None:
        names = ", ".join(found.influences) or "a real thread or socket, or a task outside the test"
        lines += ["", f"This run is unrepeatable, as it depended on {names}. It may not replay."]
    elif shrunk is None:
        lines += [
            "",
            "This run is unrepeatable: the same schedule went another way the second time. The "
            "test keeps state from run to run, or depends on something that no seed decides.",
        ]
    elif finding.is_spoilt:
        lines += [
            "",
            "A seed that had passed now fails too, so the test keeps state from seed to seed, and "
            "the tasks that one starts are cancelled at its end. Make such objects inside the "
            "test, or in a function-scoped fixture.",
        ]
    if finding.real_clocks:
        lines += [
            "",
            f"The test read a real clock, which virtual time does not reach: {finding.real_clocks}."
            " That may be why it fails. `time.monotonic` and `time.perf_counter` follow virtual "
            "time only where they are looked up in `time` at each call.",
        ]
    if page is not None:
        draw(shown.history, ending, page)
        lines += ["", f"The trace page is {page}"]
    error = SeedFailed("\n".join(lines))
    error.seed, error.__cause__ = seed, found.raised
    return error


def _raising(error: BaseException) -> list[str]:
    error = root_of(error)
    if (place := raised_at(error)) is None:
        return []
    file, line = place
    source = linecache.getline(file, line).strip()
    return [f"Then {Path(file).name}:{line} raises {type(error).__name__}: {source}".rstrip(": ")]


def _words(error: BaseException) -> str:
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    leaf = first_leaf(error)
    return text if leaf is error else f"{text}, the first of them {_words(leaf)}"


def _heading(found: Failure, shrunk: Failure | None) -> str:
    if not (shrunk or found).decisions:
        return "It fails in the plain order, with no switch or fault:"
    if shrunk is None or shrunk is found:
        return f"The schedule has {_count(found)} (*):"
    return f"The schedule, shrunk from {_count(found)} to {_count(shrunk)} (*):"


def _count(failure: Failure) -> str:
    faults = sum(isinstance(each, Fault) for each in failure.decisions)
    counts = (len(failure.decisions) - faults, "switch", "switches"), (faults, "fault", "faults")
    return " and ".join(f"{n} {one if n == 1 else many}" for n, one, many in counts if n)

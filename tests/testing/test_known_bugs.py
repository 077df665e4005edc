"""Every known bug is found, no mended twin is flagged, and a seed replays in another process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from helpers.known_bugs import BUGS
from timelane.testing import explore

LOOPS = {"asyncio": {}, "uvloop": {"use_uvloop": True}, "trio": None}


def run(loop, function, *args):
    backend = "trio" if loop == "trio" else "asyncio"
    return anyio.run(function, *args, backend=backend, backend_options=LOOPS[loop])


def names_for(loop):
    return [name for name, bug in BUGS.items() if bug.is_portable or loop != "trio"]


async def report_of(name, seeds, mended=False):
    bug = BUGS[name]
    try:
        await explore(lambda device: bug.program(mended), seeds, **bug.options)
    except AssertionError as failure:
        return str(failure)
    return None


def replay_all(loop, seeds):
    return {name: run(loop, report_of, name, [seed]) for name, seed in seeds.items()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.models)


@pytest.fixture(scope="module", params=["asyncio", slow("uvloop"), slow("trio")])
def found(request):
    """A loop, and the report of each bug on it."""
    loop = request.param
    return loop, {name: run(loop, report_of, name, 1000) for name in names_for(loop)}


def test_each_bug_is_found_and_shrunk(found):
    assert len(BUGS) >= 20
    for name, report in found[1].items():
        assert report is not None and re.search(BUGS[name].report, report), name
        assert "unrepeatable" not in report and len(re.findall(r"(?m)^\* ", report)) <= 3, report


def test_each_seed_gives_the_same_report_in_another_process(found):
    loop, reports = found
    seeds = {name: int(re.search(r"seed (\d+)", text)[1]) for name, text in reports.items()}
    program = (
        f"import json, runpy, sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
        f"print(json.dumps(runpy.run_path({__file__!r})['replay_all']({loop!r}, {seeds})))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == reports


@pytest.mark.parametrize(
    ("loop", "seeds"), [("asyncio", 10), ("trio", 5), *(slow(loop, 1000) for loop in LOOPS)]
)
@pytest.mark.timeout(600)
def test_no_twin_is_flagged(loop, seeds):
    reports = {name: run(loop, report_of, name, seeds, True) for name in names_for(loop)}
    assert {name: report for name, report in reports.items() if report} == {}

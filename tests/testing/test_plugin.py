"""The pytest plugin, in a project of its own."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import anyio, pytest

@pytest.fixture
def seen(request):
    yield (seeds := [])
    print(f"\\n{request.node.name} saw {seeds}")

async def note(seen, device):
    await anyio.sleep(3600)
    seen.append(device.seed)

@pytest.mark.explore(3)
async def test_alone(seen, sim_device):
    await note(seen, sim_device)

@pytest.mark.asyncio
@pytest.mark.explore(seeds=[4, 5])
async def test_asyncio(seen, sim_device):
    await note(seen, sim_device)

@pytest.mark.explore(seeds=2)
class TestClass:
    @pytest.mark.anyio
    @pytest.mark.parametrize("anyio_backend", ["trio"])
    async def test_anyio(self, anyio_backend, seen, sim_device):
        await note(seen, sim_device)

    def test_plain(self):
        pass

@pytest.mark.parametrize("name", ["a b"])
@pytest.mark.explore
async def test_failing(name, sim_device):
    assert sim_device.seed != 7
"""
INTERRUPTED = """
import asyncio, signal, pytest

@pytest.fixture
async def resource():
    yield
    await asyncio.sleep(1)
    print("torn", "down")

async def test_it(resource):
    signal.raise_signal(signal.SIGINT)
    while True:
        await asyncio.sleep(1)
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-sq", "--strict-markers", *arguments]
    # Loading the other plugins that are installed takes most of the time.
    unused = [f"-pno:{name}" for name in ("hypothesispytest", "cacheprovider")]
    unused += [] if "-n1" in arguments else ["-pno:xdist"]
    return subprocess.run([*command, *unused], cwd=folder, capture_output=True, text=True).stdout


def seen_by_each(printed):
    return re.findall(r"(?m)^test_\S+ saw (.*)", printed)


def test_the_marker_explores_and_prints_a_command(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    printed = run(tmp_path)
    assert seen_by_each(printed) == [f"[{seed}]" for seed in (0, 1, 2, 4, 5, 0, 1)]
    assert "1 failed, 4 passed" in printed
    command = shlex.split(re.search(r"Replay it with: pytest (.*)", printed)[1])
    assert command == ["test_it.py::test_failing[a b]", "--explore-seed=7"]


@pytest.mark.models
def test_one_seed_is_replayed_and_drawn(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    printed = run(tmp_path, "--explore-seed=7", "--explore-trace=pages")
    assert seen_by_each(printed) == ["[7]"] * 3 and "failed with seed 7" in printed
    assert len([*(tmp_path / "pages").iterdir()]) == 1


@pytest.mark.models
@pytest.mark.parametrize("mode", ["--asyncio-mode=auto", "-oanyio_mode=auto", "-pno:anyio"])
def test_the_number_of_seeds_can_be_set_in_any_mode(tmp_path, mode):
    (tmp_path / "test_it.py").write_text(TESTS)
    printed = run(tmp_path, "--explore-seeds=4", mode, "-omarkers=anyio", "-k", "alone or failing")
    assert set(seen_by_each(printed)) == {"[0]", "[1]", "[2]", "[3]"} and "failed" not in printed


def run_suite(folder, name, *arguments):
    shutil.copy(Path(__file__).with_name("suites") / name, folder / "test_it.py")
    return run(folder, *arguments)


@pytest.mark.posix  # There is no uvloop elsewhere.
def test_each_seed_has_fresh_fixtures_that_take_part_in_it(tmp_path):
    printed = run_suite(tmp_path, "fixtures.py", "-Werror::pytest.PytestUnraisableExceptionWarning")
    assert re.search(r"(?m)^7 passed", printed), printed
    assert f"log: {','.join(['set-up,test,teardown,cleanup'] * 3)}\n" in printed


@pytest.mark.parametrize("workers", ["--color=no", pytest.param("-n1", marks=pytest.mark.models)])
def test_a_whole_suite_is_explored_as_it_stands(tmp_path, workers):
    options = "--explore-all", "--explore-seeds=10", "--capture=fd", "-vv", "--tb=short", workers
    printed = run_suite(tmp_path, "unmarked.py", *options)
    assert "7 failed, 11 passed, 1 skipped" in printed, printed
    assert "explore: 9 explored, 7 ran plainly" in printed

    reasons = re.findall(r"(?m)^\d ran plainly, as (.*):\n((?: {4}.*\n)+)", printed)
    assert {
        name: reason.partition(" at ")[0]
        for reason, names in reasons
        for name in re.findall(r"::test_plain_(\w+)", names)
    } == {
        "own_loop": "it runs its own loop",
        "frozen": "it has its own clock",
        "patched": "it has its own clock",
        "real_clock": "it reads a real clock, time.monotonic",
        "once": "it keeps state, and passes only once",
        "hypothesis": "Hypothesis runs it",
        "opted_out": "it is marked no_explore",
    }

    _, *parts = re.split(r"(?m)^_+ (?:Case\.)?test_(\w+) _+$", printed.partition("= explore:")[0])
    failures = dict(zip(parts[::2], parts[1::2], strict=True))
    for name in "asyncio", "anyio", "unittest", "in_teardown", "to_a_deadlock":
        assert re.search(
            r"goes ahead(?s:.*)--explore-all --explore-seed=", failures[f"race_{name}"]
        )
    assert "Deadlock" in failures["race_to_a_deadlock"]
    assert failures["race_asyncio"].partition("Captured")[2].count("output of one run") == 1
    assert "It fails without exploring too" in failures["broken"]
    assert "cannot be explored, as it has its own clock" in failures["marked_frozen"]


@pytest.mark.posix
def test_ctrl_c_tears_down_the_fixtures_and_ends_the_session(tmp_path):
    (tmp_path / "test_it.py").write_text(INTERRUPTED)
    printed = run(tmp_path, "--explore-all", "--asyncio-mode=auto")
    assert printed.count("torn down") == 1 and "KeyboardInterrupt" in printed


def test_a_run_that_does_not_use_it_imports_nothing_of_timelane(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it(): assert {'pytest_timelane', 'timelane', 'numpy'} & set(sys.modules) == "
        "{'pytest_timelane'}"
    )
    assert "1 passed" in run(tmp_path)

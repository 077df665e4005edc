"""The pytest plugin, in a project of its own."""

import re
import shlex
import subprocess
import sys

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


def run(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-sq", "--strict-markers", *arguments]
    # Loading the other plugins that are installed takes most of the time.
    unused = [f"-pno:{name}" for name in ("hypothesispytest", "xdist", "cacheprovider")]
    return subprocess.run([*command, *unused], cwd=folder, capture_output=True, text=True).stdout


def seen_by_each(printed):
    return re.findall(r"(?m)^test_\S+ saw (.*)", printed)


def test_the_marker_explores_and_prints_a_command(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    printed = run(tmp_path)
    assert seen_by_each(printed) == ["[0, 1, 2]", "[4, 5]", "[0, 1]"]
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
    assert set(seen_by_each(printed)) == {"[0, 1, 2, 3]"} and "failed" not in printed


def test_a_run_that_does_not_use_it_imports_nothing_of_timelane(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it(): assert {'pytest_timelane', 'timelane', 'numpy'} & set(sys.modules) == "
        "{'pytest_timelane'}"
    )
    assert "1 passed" in run(tmp_path)

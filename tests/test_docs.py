"""The documentation runs, and points only at things that exist."""

import http.client
import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import timelane as tl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)

# A page is one program, in a process of its own, and may await at its top level.
RUNNER = """
import ast, asyncio, inspect, sys
sys.path.append(sys.argv[2])
code = compile(sys.stdin.buffer.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
outcome = eval(code, {"__name__": "__main__"})
if inspect.iscoroutine(outcome):
    asyncio.run(outcome)
"""


def program_of(page):
    """The page's Python, each line where it stands on the page."""
    text, lines = page.read_text("utf-8"), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(1)) - len(lines))
        lines += block.group(1).splitlines()
    return "\n".join(lines)


# The tests of Ray run its page, on their cluster.
RUNNABLE = [page for page in PAGES if program_of(page) and page.name != "ray.md"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path, request):
    program = program_of(page)
    if "MiniLM" in program:
        request.getfixturevalue("minilm_path")
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, page, ROOT / "examples"],
        input=program,
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert done.returncode == 0, done.stderr


def test_the_first_example_of_the_README_is_a_script(tmp_path):
    script = tmp_path / "first.py"
    script.write_text(BLOCK.search(PAGES[0].read_text("utf-8")).group(1), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["True"], done.stderr


def test_the_server_command_of_the_README_answers_its_request(minilm_path):
    lines = PAGES[0].read_text("utf-8").splitlines()
    command, request = (
        next(shlex.split(line, comments=True) for line in lines if line.startswith(start))
        for start in ("timelane serve", "curl")
    )
    program = shutil.which(command[0], path=sysconfig.get_path("scripts"))
    arguments = [program, *command[1:], "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(line.rpartition(":")[2] for line in server.stderr if "Serving on" in line)
            client = http.client.HTTPConnection("127.0.0.1", int(port))
            route = "/" + request[1].partition("/")[2]
            client.request("POST", route, request[-1], {"Content-Type": "application/json"})
            answer = json.load(client.getresponse())
        finally:
            server.kill()
    assert len(answer["data"][0]["embedding"]) == 384


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)", prose) if not exists(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_and_make_targets_exist(page):
    text, makefile = page.read_text("utf-8"), (ROOT / "Makefile").read_text("utf-8")
    folders = "benchmarks|examples|frontends|kernels|queues|runtime|scheduler|src|tests"
    paths = re.findall(rf"[` ]((?:{folders})/[\w./]*[\w/])", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"`make (\w[\w-]*\w)[` ]", text)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    classes = tl.Buffer, tl.CommandBuffer, tl.Device, tl.Fence, tl.Module, tl.Pending, tl.Queue
    members = {name for each in (*classes, tl.Semaphore, tl.State) for name in dir(each)}
    # What other layers read of a handle. The reference says that such attributes may change.
    members -= {"loaded", "points", "operation", "path", "storage", "offset", "writable"}
    members -= {"redirect"}
    wanted = {*tl.__all__, *(name for name in members if not name.startswith("_"))}
    assert {
        name for name in wanted if not re.search(rf"(`|`await |\.){name}\b", reference)
    } == set()

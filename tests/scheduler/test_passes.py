"""Each pass on text, before and after: the cases in cases/, and the example in the manual."""

import re
from pathlib import Path

import pytest

import timelane as tl
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.scheduler import opt

HERE = Path(__file__).parent
PASS_NAMES = opt.pass_names(CPU_LOWERING)
CASE = re.compile(r"// case: (.*?)\n// passes: (.*?)\n(.*?)// after\n(.*?)(?=\n// case: |\Z)", re.S)
EXAMPLE = re.compile(r"```text\n(.*?)// after (.*?)\n(.*?)```", re.S)

CASES = {
    f"{path.stem}: {title}": (names.split(), before, after)
    for path in sorted((HERE / "cases").glob("*.txt"))
    for title, names, before, after in CASE.findall(path.read_text())
}
PAGE = (HERE.parents[1] / "docs/scheduler.md").read_text()
MANUAL = {
    f"manual: {names}": (names.split(), before, after)
    for before, names, after in EXAMPLE.findall(PAGE)
}


def run_passes(text, names, source="<text>"):
    return opt.run_passes(text, names, CPU_LOWERING, source)


@pytest.mark.parametrize("title", [*CASES, *MANUAL])
def test_before_and_after(title):
    names, before, after = (CASES | MANUAL)[title]
    assert run_passes(before, names) == after
    assert run_passes(after, []) == after


def test_the_manual_lists_every_pass_in_order():
    rows = re.findall(r"^\| `([\w-]+)` \|(?: CPU,?)?(?: optional)? \|", PAGE, re.MULTILINE)
    assert tuple(rows) == PASS_NAMES


def test_every_pass_has_an_example_in_which_it_changes_something():
    examples = [case for title, case in CASES.items() if title.startswith("every_pass:")]
    assert tuple(names[-1] for names, _, _ in examples) == PASS_NAMES
    for names, before, after in examples:
        assert run_passes(before, names[:-1]) != after


SQUARE = """// The first line is a comment.
public @main(%x: f32[n]) {
  %y = multiply(%x, %x) : f32[n]
  return(%y)
}
"""


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ("hal", "3:3: this multiply has to go through the pass fuse before hal"),
        ("fuse regions", "this dispatch has to go through the pass outline before regions"),
        ("fuse outline regions", "this executable has to go through the pass distribute"),
        ("fuse fold", "this dispatch comes from the pass fuse, so it is too late to run fold"),
        (" ".join([*PASS_NAMES, "elide"]), "too late to run elide"),
    ],
)
def test_a_pass_at_the_wrong_stage_is_refused(names, problem):
    with pytest.raises(tl.CompileError, match=r"^square\.ir:\d+:\d+: ") as caught:
        run_passes(SQUARE, names.split(), "square.ir")
    assert problem in str(caught.value)


def test_an_unknown_pass_lists_the_known_ones():
    with pytest.raises(tl.InputError, match=r"no pass 'fuze'.*fuse, fold-slices"):
        run_passes(SQUARE, ["fuze"])


def test_passes_one_at_a_time_through_text_give_what_compile_gives(make_device):
    def fn(x):
        return tl.scan(lambda total, row: (total + row.max(), row * 2), x.sum(), x)

    module = tl.compile(fn, tl.Spec(("n", "m")), device=make_device("reference"))
    text = module.ir("input")
    for name in PASS_NAMES[:-1]:
        text = run_passes(text, [name])
    assert text == module.ir("hal")

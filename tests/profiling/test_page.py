"""The trace page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper

import timelane as tl

MARKUP = '</script><img src=x onerror="window.injected=1"><!-- \u2028 TRACE_DATA'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,800 --dump-dom"
)
ERRORS = "<script>var errors = []; onerror = message => errors.push(message);</script>"
VISITOR = """<script>
const {left, top: upper} = canvas.getBoundingClientRect();
const act = (Kind, name, x, y, more) =>
  canvas.dispatchEvent(new Kind(name, {clientX: left + x, clientY: upper + y, ...more}));
const seen = {errors, injected: Boolean(window.injected || document.images.length)};
const cells = id => [...document.querySelectorAll(`#${id} tbody tr`)].map(
  row => [...row.cells].map(cell => cell.textContent));
[seen.calls, seen.dispatches] = [cells("calls"), cells("dispatches")];
seen.stages = cells("pipelines");
seen.summary = byId("summary").textContent;
if (calls.length) {
  const before = view.end - view.start, picture = canvas.toDataURL();
  act(WheelEvent, "wheel", 600, 10, {deltaY: -500});
  seen.zoom = before / (view.end - view.start);
  seen.redrawn = picture !== canvas.toDataURL();
  const grabbed = timeAt(600);
  act(PointerEvent, "pointerdown", 600, 10);
  act(PointerEvent, "pointermove", 500, 10);
  dispatchEvent(new PointerEvent("pointerup"));
  seen.dragged = xOf(grabbed);
  callRows.rows[0].click();
  const row = tracks.findIndex(track => track.spans.includes(calls[0]));
  act(PointerEvent, "pointermove", 700, yOf(row) + 5);
  seen.tip = tip.hidden ? null : tip.textContent;
  seen.injected ||= document.images.length > 0;
}
document.body.replaceChildren(element("pre", {}, JSON.stringify(seen)));
</script>"""


def visit(page):
    """What a visitor who zooms, drags, clicks and hovers finds on `page`."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    text = page.read_text("utf-8")
    assert not re.search(r"https?:|<link|src=\"", text), "the page needs no other file"
    page.write_text(text.replace("<body>", f"<body>{ERRORS}") + VISITOR, "utf-8")
    flags = [*FLAGS.split(), f"--user-data-dir={page.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    done = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, timeout=110)
    seen = json.loads(html.unescape(re.findall("<pre>(.*)</pre>", done.stdout.decode())[0]))
    assert seen["errors"] == [] and not seen["injected"]
    return seen


def test_the_page_works_and_shows_markup_as_text(cpu, tmp_path):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n"]) for n in (MARKUP, "y"))
    node = helper.make_node("Relu", [MARKUP], ["y"], name=MARKUP)
    module = tl.compile(helper.make_model(helper.make_graph([node], "g", [x], [y])), device=cpu)

    def inverse(number):
        return 1 / number

    inverse.__name__ = MARKUP
    with tl.trace(tmp_path / "run.html"):
        first = module.submit(np.ones(1 << 20, np.float32))
        module(first)
        with tl.pipeline([0, 1, 2], inverse, on_error="return") as results:
            list(results)
    seen = visit(tmp_path / "run.html")
    assert sorted(row[1] for row in seen["calls"]) == [f"{MARKUP} (1048576,)", f"{MARKUP} pending"]
    ((_, source, runs, *_),) = seen["dispatches"]
    assert "<img src=x" in source and runs == "2"
    assert seen["zoom"] > 2 and seen["redrawn"] and seen["dragged"] == pytest.approx(500)
    assert seen["tip"].startswith("call of 'main': ") and "running: " in seen["tip"]
    assert MARKUP in seen["tip"]
    assert [row[0] for row in seen["stages"]] == ["source", MARKUP, "consumer"]
    assert seen["stages"][1][1:5] == ["1", "3", "1", "0"]


def test_an_empty_trace_makes_a_page(tmp_path):
    with tl.trace(tmp_path / "run.html"):
        pass
    assert visit(tmp_path / "run.html")["summary"].startswith("0 calls")

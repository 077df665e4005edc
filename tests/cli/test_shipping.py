"""A cache that is filled on one machine, and used on others."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import onnx
import pytest

from helpers.onnx_models import normal, parse
from helpers.systems import COMMAND, WINDOWS
from helpers.waiting import run_script, script
from timelane.cli.main import main
from timelane.kernels.codegen import levels

MANUAL = (Path(__file__).parents[2] / "docs" / "saving.md").read_text("utf-8")
NOBODY = 65534
needs_v3 = pytest.mark.skipif(
    not levels.native().is_x86 or not levels.runs_here(levels.level("x86-64-v3")),
    reason="this CPU cannot run x86-64-v3",
)
IS_ROOT = not WINDOWS and os.geteuid() == 0
needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can become another user")

# It changes its user after its imports, as that user may be unable to read this Python.
SERVICE = """
    import json, os, sys, warnings
    import numpy as np, timelane as tl
    import timelane.frontends.onnx_import.fallback, timelane.kernels.cpu.executor.building
    import timelane.kernels.cpu.executor.recorder, timelane.runtime.format.contents
    import timelane.runtime.vm.translate, timelane.scheduler.compile
    from timelane.support import progress
    from timelane.kernels.codegen import levels, target
    from timelane.runtime.caches import artifacts, onnx_imports

    timelane.kernels.cpu.passes.CPU_LOWERING.passes()
    onnx_imports.importer_digest(), artifacts.scheduler_digest(), levels.generator()
    onnx_imports._onnx_version = onnx_imports._onnx_version().copy
    {before}
    steps = set()
    progress.watcher.set(steps.add)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total = float(tl.compile({model!r})(np.ones((2, 8), "f")).sum())
    slow = sorted({{s.split()[0] for s in steps}} & {{"importing", "scheduling", "compiling"}})
    said = [str(each.message) for each in caught]
    print(json.dumps(dict(total=total, slow=slow, said=said, cpu=levels.host().cpu)))
"""
WEIGHT = normal(8, 40)


def serve(folder, cache, model="model.onnx", before=""):
    environment = os.environ | {"TIMELANE_CACHE": str(cache)}
    source = SERVICE.format(model=model, before=before)
    done = subprocess.run(script(source), cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    assert report.pop("total") == pytest.approx(2 * WEIGHT.sum(), rel=1e-5)
    return report


@pytest.fixture(scope="module")
def image():
    """The manual's Dockerfile, carried out by hand. What it built is then moved."""
    (dockerfile,) = re.findall(r"```dockerfile\n(.*?)```", MANUAL, re.DOTALL)
    (command,) = re.findall(r"^RUN timelane (.*)", dockerfile, re.MULTILINE)
    (cache,) = re.findall(r"^ENV TIMELANE_CACHE=/app/(.*)", dockerfile, re.MULTILINE)
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        (built := Path(top, "built")).mkdir()
        graph = "g (float[n, 8] x) => (float[n, 40] y) { y = MatMul(x, w) }"
        onnx.save(parse(graph, w=WEIGHT), built / "model.onnx")
        arguments = shlex.split(command.replace("/app", built.as_posix()))
        subprocess.run([COMMAND, *arguments], cwd=built, check=True, capture_output=True)
        app = built.rename(Path(top, "app"))
        yield app, app / cache


@needs_v3
@pytest.mark.parametrize("model", ["model.onnx", "model.tlm"])
def test_another_user_starts_warm_from_a_cache_that_it_cannot_write(image, model):
    best = "x86-64-v4" if levels.runs_here(levels.level("x86-64-v4")) else "x86-64-v3"
    before = f"os.setuid({NOBODY})" if IS_ROOT else ""
    assert serve(*image, model, before) == {"slow": [], "said": [], "cpu": best}


def lacking(*features):
    kept = [each for each in levels.native().features.split(",") if not each.startswith(features)]
    own = f"target.Target(levels.native().triple, 'x86-64', {','.join(kept)!r})"
    return f"own = {own}; levels.native = lambda: own"


@needs_v3
def test_a_lesser_cpu_takes_a_lower_level_or_says_that_there_is_none(image, tmp_path):
    folder, cache = image[0], shutil.copytree(image[1], tmp_path / "cache")
    assert serve(folder, cache, before=lacking("+avx512")) == {
        "slow": [],
        "said": [],
        "cpu": "x86-64-v3",
    }
    report = serve(folder, cache, before=lacking("+avx", "+fma", "+f16c", "+v", "+amx", "+s"))
    assert report["slow"] == ["compiling"] and len(report["said"]) == 1
    assert "levels that this CPU lacks" in report["said"][0]


@needs_v3
@needs_root
def test_a_cache_that_may_not_be_read_gives_one_warning(image, tmp_path):
    cache = shutil.copytree(image[1], image[0] / "private")
    cache.chmod(0o700)
    (said,) = serve(image[0], cache, "model.tlm", f"os.setuid({NOBODY})")["said"]
    assert f"the cache in {cache} cannot be used" in said and "may not read" in said


@pytest.mark.parametrize(
    ("options", "problem"),
    [(["--cpu", "native"], "needs --cache"), (["--cache", "c", "--cpu", "z80"], "one of native")],
)
def test_a_wrong_level_is_refused_before_any_work(options, problem, capsys):
    assert main(["compile", "absent.onnx", *options]) != 0
    assert problem in capsys.readouterr().err


@pytest.mark.skipif(not levels.native().is_x86, reason="only x86 can lack these conversions")
def test_float16_is_exact_on_a_cpu_without_f16c():
    run_script("""
        import numpy as np, timelane as tl
        from timelane.kernels.codegen import levels

        old = levels.level("x86-64-v2")
        levels.native = lambda: old
        np.seterr(all="ignore")
        halves = np.arange(2**16).astype("u2").view("f2")
        wide = halves.astype("f4")
        between = (wide[:0x7BFF] + wide[1:0x7C00]) / 2
        floats = np.concatenate([wide, between, np.nextafter(between, 0), -between, [7e4, 65520]])
        for x, dtype in ((halves, "f4"), (floats.astype("f4"), "f2")):
            converted = tl.compile(lambda x: x.astype(dtype), x)(x)
            np.testing.assert_array_equal(converted, x.astype(dtype))
            assert (np.signbit(converted) == np.signbit(x)).all()
    """)


@pytest.mark.posix
def test_a_long_load_shows_its_progress_on_a_terminal_and_a_short_one_nothing():
    def shown(quiet):
        source = f"""
            import timelane as tl
            tl.runtime.loading.QUIET_SECONDS = {quiet}
            tl.compile(lambda x: -x, tl.Spec(3), device=tl.Device("reference"))
        """
        ours, theirs = os.openpty()
        subprocess.run(
            script(source), stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"}
        )
        os.write(theirs, b".")
        text = os.read(ours, 1 << 16)
        os.close(ours), os.close(theirs)
        return text

    assert b"scheduling" in shown(0) and shown(1000) == b"."

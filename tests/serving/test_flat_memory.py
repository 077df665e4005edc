"""Short forms of benchmarks/memory.py. They count Python's blocks, which load does not disturb."""

import itertools
import sysconfig

from memory import Usage, long_pipeline, many_shapes

import timelane as tl

# Free-threaded Python goes on counting some 10,000 blocks that other threads have freed, so it
# takes a longer run to show the same growth for an item.
SCALE = 10 if sysconfig.get_config_var("Py_GIL_DISABLED") else 1


def test_a_pipeline_keeps_nothing_for_an_item(cpu):
    early, late = long_pipeline(5000 * SCALE, cpu)
    assert late.python_blocks - early.python_blocks < 2000 * SCALE
    assert cpu.stats().peak_bytes < 1 << 20


def test_an_item_that_expands_without_end_keeps_nothing(tmp_path):
    stages = tl.flat_map(itertools.count, workers=2), tl.filter(abs), tl.batch(7), tl.flat_map(iter)
    with tl.pipeline([0, 0], *stages, checkpoint=tmp_path / "job", with_source=True) as results:
        list(itertools.islice(results, 500))
        early = Usage.now()
        assert next(itertools.islice(results, 4500 * SCALE, None))[1] == 501 + 4500 * SCALE
        assert Usage.now().python_blocks - early.python_blocks < 2000 * SCALE


def test_a_module_keeps_nothing_for_a_shape(cpu, monkeypatch):
    for module in ("entry", "planner"):  # So that their caches are full before the first count.
        monkeypatch.setattr(f"timelane.runtime.calls.{module}.MAX_PLANS", 16)
    early, late = many_shapes(900, cpu)
    assert late.python_blocks - early.python_blocks < 700
    assert cpu.stats().idle_bytes < 16 * cpu.stats().peak_bytes

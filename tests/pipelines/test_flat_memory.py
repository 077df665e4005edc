"""Short forms of benchmarks/memory.py. They count Python's blocks, which load does not disturb."""

import itertools
import sysconfig

from memory import Usage, long_pipeline, many_shapes

import timelane as tl

FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")


def growth(early, late):
    """Free-threaded Python frees an int late if another thread made it, so its count of blocks
    swings by more than a leak would add. Its count of containers is steady."""
    if FREE_THREADED:
        return late.python_containers - early.python_containers
    return late.python_blocks - early.python_blocks


def test_a_pipeline_keeps_nothing_for_an_item(cpu):
    assert growth(*long_pipeline(5000, cpu)) < 2000
    assert cpu.stats().peak_bytes < 1 << 20


def test_an_item_that_expands_without_end_keeps_nothing(tmp_path):
    stages = tl.flat_map(itertools.count, workers=2), tl.filter(abs), tl.batch(7), tl.flat_map(iter)
    options = {"checkpoint": tmp_path / "job", "commit": None, "with_source": True}
    with tl.pipeline([0, 0], *stages, **options) as results:
        list(itertools.islice(results, 500))
        early = Usage.now()
        assert next(itertools.islice(results, 4500, None))[1] == 5001
        assert growth(early, Usage.now()) < 2000


def test_a_module_keeps_nothing_for_a_shape(cpu, monkeypatch):
    for module in ("entry", "planner"):  # So that their caches are full before the first count.
        monkeypatch.setattr(f"timelane.runtime.calls.{module}.MAX_PLANS", 16)
    early, late = many_shapes(900, cpu)
    assert late.python_blocks - early.python_blocks < 700
    assert cpu.stats().idle_bytes < 16 * cpu.stats().peak_bytes

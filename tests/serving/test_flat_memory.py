"""Short forms of benchmarks/memory.py. They count Python's blocks, which load does not disturb."""

from memory import long_pipeline, many_shapes


def test_a_pipeline_keeps_nothing_for_an_item(cpu):
    early, late = long_pipeline(5000, cpu)
    assert late.python_blocks - early.python_blocks < 2000
    assert cpu.stats().peak_bytes < 1 << 20


def test_a_module_keeps_nothing_for_a_shape(cpu):
    early, late = many_shapes(1600, cpu)
    assert late.python_blocks - early.python_blocks < 700
    assert cpu.stats().idle_bytes < 16 * cpu.stats().peak_bytes

"""Defaults follow the CPUs and the memory that the process may really use."""

import pytest

import timelane as tl
from timelane.support.platform import limits, topology

LAYOUTS = {
    "v2": ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000",
                           "pod/app/memory.max": "2000000", "pod/memory.max": "max"}),
    "v1": ("4:cpu,cpuacct:/app\n3:memory:/app",
           {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000",
            "cpu/app/cpu.cfs_quota_us": "-1", "cpu/app/cpu.cfs_period_us": "100000",
            "memory/app/memory.limit_in_bytes": "2000000"}),
}  # fmt: skip


@pytest.mark.parametrize(("cpus", "lanes"), [(8, 3), (2, 2)])
@pytest.mark.parametrize("version", LAYOUTS)
def test_defaults_follow_the_container(version, cpus, lanes, tmp_path, monkeypatch):
    membership, files = LAYOUTS[version]
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "allowed_cpus", lambda: set(range(cpus)))
    monkeypatch.setattr(topology, "domains", lambda: [topology.Domain(cpus)])
    stats = tl.Device().stats()
    assert (stats.lanes, stats.memory_limit) == (lanes, 1_000_000)


@pytest.mark.parametrize(
    "options", [{"kind": "gpu"}, {"lanes": 0}, {"memory_limit": "1G"}, {"max_pending": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(tl.InputError):
        tl.Device(**options)

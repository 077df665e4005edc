"""Machines as Linux describes them under /sys/devices, and a way to pretend to be one."""

from typing import NamedTuple

from timelane.kernels.cpu.executor import lanes
from timelane.support.platform import topology


class Machine(NamedTuple):
    caches: list
    """For each last-level cache: its NUMA node, and the logical CPUs of each of its cores."""
    atoms: str = ""
    capacities: tuple = ()

    @property
    def cpus(self):
        return {cpu for _, cores in self.caches for core in cores for cpu in core}


def cores(first, count, sibling=None):
    return [(n,) if sibling is None else (n, n + sibling) for n in range(first, first + count)]


MACHINES = {
    "one core with SMT": Machine([(0, cores(0, 1, 1))]),
    "Ryzen 9 5950X": Machine([(0, cores(0, 8, 16)), (0, cores(8, 8, 16))]),
    "two Xeons of 24 cores": Machine([(0, cores(0, 24, 48)), (1, cores(24, 24, 48))]),
    "Core i9-12900K": Machine(
        [(0, [(n, n + 1) for n in range(0, 16, 2)] + cores(16, 8))], atoms="16-23"
    ),
    "RK3588": Machine([(0, cores(0, 8))], capacities=(414,) * 4 + (1024,) * 4),
}


def pretend_to_be(name, monkeypatch, folder, cpuset=None, quota=1024):
    """Gives the list in which each lane notes the CPUs that it would be pinned to."""
    machine, files, pinned = MACHINES[name], {}, []
    for node, shared in machine.caches:
        for core in shared:
            for cpu in core:
                own = f"system/cpu/cpu{cpu}"
                files[f"{own}/topology/thread_siblings_list"] = ",".join(map(str, core))
                files[f"{own}/cache/index3/shared_cpu_list"] = ",".join(map(str, sum(shared, ())))
                files[f"{own}/node{node}"] = ""
                if machine.capacities:
                    files[f"{own}/cpu_capacity"] = machine.capacities[cpu]
    if machine.atoms:
        files["cpu_atom/cpus"] = machine.atoms
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")
    allowed = set(cpuset or machine.cpus)
    monkeypatch.setattr(topology, "DEVICES", folder)
    monkeypatch.setattr(topology, "allowed_cpus", lambda: allowed)
    monkeypatch.setattr("os.sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    for module in (topology, lanes):
        monkeypatch.setattr(module, "usable_cpus", lambda: min(len(allowed), quota))
    return pinned

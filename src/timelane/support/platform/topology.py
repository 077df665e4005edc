"""The cores that this process may use, and the teams that lanes form on them."""

import contextlib
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .limits import allowed_cpus, usable_cpus

DEVICES = Path("/sys/devices")
MAX_TEAM = 16
SLOW_SHARE = 0.7
"""A core with less than this share of the best one's capacity is an efficiency core."""


class Domain(NamedTuple):
    """Cores of one speed that share a NUMA node and the last level of cache."""

    cores: int
    cpus: frozenset[int] = frozenset()
    """Their logical CPUs, where the system tells."""
    node: int = 0
    is_slow: bool = False


class Placement(NamedTuple):
    """Of one lane."""

    team: int
    seat: int
    """Its number within the team."""
    domain: Domain

    def pin_this_thread(self) -> None:
        if sys.platform == "linux" and self.domain.cpus:
            with contextlib.suppress(OSError):  # The process may have lost those CPUs since.
                os.sched_setaffinity(0, self.domain.cpus)


def default_lanes() -> int:
    """One for each physical core, within the quota. A lone core with SMT gets two."""
    return min(max(sum(each.cores for each in domains()), 2), usable_cpus())


def place_lanes(count: int) -> list[Placement]:
    """Lanes that fill the machine stay in their domains. Fewer are left to the system, since other
    processes would choose the same cores.
    """
    found = domains()
    if len(found) == 1 or min(count, usable_cpus()) < sum(each.cores for each in found):
        found = [Domain(min(count, usable_cpus()))]
    places: list[Placement] = []
    for domain in found:
        teams, first = math.ceil(domain.cores / MAX_TEAM), places[-1].team + 1 if places else 0
        size = math.ceil(domain.cores / teams)
        places += (Placement(first + n // size, n % size, domain) for n in range(domain.cores))
    return [places[number % len(places)] for number in range(count)]


def domains() -> list[Domain]:
    """The fast ones first."""
    if sys.platform != "linux":
        import psutil

        physical = psutil.cpu_count(logical=False) or psutil.cpu_count()
        return [Domain(math.ceil(physical * len(allowed_cpus()) / psutil.cpu_count()))]
    folders = {cpu: DEVICES / f"system/cpu/cpu{cpu}" for cpu in sorted(allowed_cpus())}
    capacities = {cpu: int(_read(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    slow = _cpu_list(_read(DEVICES / "cpu_atom/cpus"))
    slow |= {cpu for cpu, own in capacities.items() if own < SLOW_SHARE * max(capacities.values())}
    cores: dict[tuple[bool, int, str], dict[int, str]] = defaultdict(dict)
    for cpu, folder in folders.items():
        node = next((int(each.name[4:]) for each in folder.glob("node[0-9]*")), 0)
        key = cpu in slow, node, _read(folder / "cache/index3/shared_cpu_list")
        cores[key][cpu] = _read(folder / "topology/thread_siblings_list") or str(cpu)
    found = (
        Domain(len(set(siblings.values())), frozenset(siblings), node, is_slow)
        for (is_slow, node, _), siblings in cores.items()
    )
    return sorted(found, key=lambda domain: (domain.is_slow, domain.node))


def _read(path: Path) -> str:
    """Nothing if the system does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    """From such as "0-3,8"."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}

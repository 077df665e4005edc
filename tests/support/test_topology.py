"""The number of lanes and their teams, on machines that are described and not at hand."""

from collections import Counter

import pytest

from helpers.topologies import pretend_to_be
from timelane.support.platform.topology import default_lanes, place_lanes

pytestmark = pytest.mark.linux


def teams_of(places):
    """The size of each, its node, whether it is slow, and to how many CPUs it is pinned."""
    counts = Counter((each.team, each.domain) for each in places)
    return [(n, d.node, d.is_slow, len(d.cpus)) for (_, d), n in counts.items()]


@pytest.mark.parametrize(
    ("name", "limits", "teams"),
    [
        ("one core with SMT", {}, [(2, 0, False, 0)]),
        ("one core with SMT", {"quota": 1}, [(1, 0, False, 0)]),
        ("Ryzen 9 5950X", {}, [(8, 0, False, 16)] * 2),
        ("Ryzen 9 5950X", {"quota": 6}, [(6, 0, False, 0)]),
        ("Ryzen 9 5950X", {"cpuset": [0, 1, 2, 16, 17, 18]}, [(3, 0, False, 0)]),
        ("Ryzen 9 5950X", {"cpuset": range(6, 11)}, [(2, 0, False, 2), (3, 0, False, 3)]),
        ("two Xeons of 24 cores", {}, [(12, 0, False, 48)] * 2 + [(12, 1, False, 48)] * 2),
        ("Core i9-12900K", {}, [(8, 0, False, 16), (8, 0, True, 8)]),
        ("RK3588", {}, [(4, 0, False, 4), (4, 0, True, 4)]),
    ],
)
def test_the_default(name, limits, teams, monkeypatch, tmp_path):
    pretend_to_be(name, monkeypatch, tmp_path, **limits)
    assert teams_of(place_lanes(default_lanes())) == teams


@pytest.mark.parametrize(
    ("lanes", "teams"),
    [(4, [(4, 0, False, 0)]), (20, [(10, 0, False, 0)] * 2)],
)
def test_lanes_that_do_not_fill_the_machine_are_not_pinned(lanes, teams, monkeypatch, tmp_path):
    pretend_to_be("two Xeons of 24 cores", monkeypatch, tmp_path)
    assert teams_of(place_lanes(lanes)) == teams


def test_more_lanes_than_cores_join_the_same_teams(monkeypatch, tmp_path):
    pretend_to_be("Ryzen 9 5950X", monkeypatch, tmp_path)
    assert teams_of(place_lanes(32)) == [(16, 0, False, 16)] * 2


def test_a_system_that_describes_nothing_has_a_core_for_each_cpu(monkeypatch, tmp_path):
    pretend_to_be("Ryzen 9 5950X", monkeypatch, tmp_path)
    monkeypatch.setattr("timelane.support.platform.topology.DEVICES", tmp_path / "nothing")
    assert default_lanes() == 32

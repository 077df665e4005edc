import sys

import pytest

from helpers.call_stress import stress_calls
from helpers.stress import stress
from helpers.systems import WINDOWS


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "seed"), [("cpu", 0), ("reference", 100)])
async def test_random_graphs_match_the_model(kind, seed):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        tally = await stress(3000, seed, kind)
    finally:
        sys.setswitchinterval(before)
    assert all(tally[outcome] for outcome in ("succeeded", "raised", "cancelled", "skipped"))


@pytest.mark.anyio
async def test_random_calls_leave_exact_state_and_no_leak():
    tally, _ = await stress_calls(1500)
    assert all(tally[outcome] for outcome in ("returned", "chained", "Refused"))
    assert tally["forks"] or WINDOWS

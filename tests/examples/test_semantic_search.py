import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "semantic_search.py"


def search(query, **environment):
    done = subprocess.run(
        [sys.executable, SCRIPT, query],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-3], done.stderr


def test_it_matches_by_meaning(minilm_path):
    best, warnings = search("astronomy news")
    assert "telescope" in best and "built-in" not in warnings


def test_with_no_network_it_says_so_and_still_runs(tmp_path):
    best, warnings = search("bicycle chain", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "bicycle" in best and "Using a small built-in model" in warnings

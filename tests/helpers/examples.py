"""Runs the examples as their users do."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(name, *args):
    return [sys.executable, str(EXAMPLES / name), *map(str, args)]


def run_example(name, *args, succeeds=True):
    done = subprocess.run(command(name, *args), capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done

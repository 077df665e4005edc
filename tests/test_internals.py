import importlib.metadata

import trio

import timelane as tl
from timelane.internals import self_check


def test_what_we_take_from_other_projects_internals_still_holds():
    assert trio.lowlevel and self_check() == []


def test_the_version_is_that_of_the_package():
    assert tl.__version__ == importlib.metadata.version("timelane")

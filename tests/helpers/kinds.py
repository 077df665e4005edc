"""Every kind of device that the tests run on, by name."""

import os

import pytest

import timelane as tl
from helpers.opaque import OpaqueBackend
from timelane.testing import SimDevice

ADAPTER = os.environ.get("TIMELANE_TEST_ADAPTER", "llvmpipe")
REMOTE = ("opaque", "gpu")
"""The kinds whose memory is not the host's."""
PAGED = ("cpu", "reference", "sim", "sync", "opaque")
"""Those on which a cache takes only the pages that it has written."""

with_cpu_passes = pytest.mark.parametrize("device", ["cpu", "reference"], indirect=True)
"""For a test of what only those make."""


def open_gpu(**options):
    try:
        return tl.Device("gpu", adapter=ADAPTER, **options)
    except tl.InputError as error:
        if os.environ.get("CI") or not any(word in str(error) for word in ("GPU", "adapter")):
            raise
        pytest.skip(str(error))


def open_device(kind, **options):
    if kind == "sim":
        return SimDevice(**options)
    if kind == "gpu":
        return open_gpu(**options)
    return tl.Device(OpaqueBackend if kind == "opaque" else kind, **options)

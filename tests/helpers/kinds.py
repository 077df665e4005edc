"""Every kind of device that the tests run on, by name."""

import timelane as tl
from helpers.opaque import OpaqueBackend
from timelane.testing import SimDevice


def open_device(kind, **options):
    if kind == "sim":
        return SimDevice(**options)
    return tl.Device(OpaqueBackend if kind == "opaque" else kind, **options)

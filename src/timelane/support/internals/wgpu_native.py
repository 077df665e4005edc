"""What the GPU backend needs of wgpu-py beyond its documented interface."""

import wgpu

READ_WITHOUT_SUBMITTING = "READ_NOSYNC"
"""The mode of a mapping. With plain "READ", wgpu-py first makes an empty submission of its own."""


def stop_releasing() -> None:
    """Leave the driver's objects alone from now on. Releasing one may wait for the GPU, or for a
    thread that a forked child does not have.
    """
    for kind in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
        kind.__del__ = lambda self: None


def holds() -> bool:
    return all("__del__" in vars(kind) for kind in (wgpu.GPUObjectBase, wgpu.GPUAdapter))

import threading

import pytest

from helpers.kinds import ADAPTER, open_gpu


@pytest.fixture
def gpu(make_device):
    return make_device("gpu")


@pytest.fixture
def counts(gpu):
    return gpu.backend.queue.buffers.counts


class Lesser:
    """An adapter with fewer features or lower limits than it really has."""

    def __init__(self, adapter, without, limits):
        self._adapter, self._limits = adapter, limits
        self.summary, self.features = adapter.summary, adapter.features - set(without)

    def request_device_sync(self, **options):
        return self._adapter.request_device_sync(required_limits=self._limits, **options)


@pytest.fixture
def own_gpu(make_device, monkeypatch):
    """Makes a device that shares its adapter with no other."""
    open_gpu().close()
    from timelane.kernels.gpu import adapters

    def make(without=(), limits=None, **options):
        adapter = Lesser(adapters.choose_adapter(ADAPTER), without, limits)
        with monkeypatch.context() as patch:
            patch.setattr(adapters, "_open", {})
            patch.setattr(adapters, "choose_adapter", lambda name: adapter)
            return make_device("gpu", **options)

    return make


@pytest.fixture
def busy_gpu(gpu, monkeypatch):
    """An event. Until it is set, nothing that has been submitted seems to have finished."""
    from timelane.kernels.gpu.batch import Batch

    done, collect = threading.Event(), Batch.collect
    monkeypatch.setattr(Batch, "collect", lambda batch: done.wait(100) and collect(batch))
    yield done
    done.set()

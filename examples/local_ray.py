"""Starts Ray on this machine so that it connects to loopback only. Import this before `ray`.

Serve's replicas still listen on every interface: Ray has no setting for that.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import platformdirs

SETTINGS = {
    # Otherwise a node finds its address by opening a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Some clusters report even that reporting is off. This leaves nowhere to send that.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Under `uv run`, each worker would build an environment of its own from the package index.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
NODE = {
    "include_dashboard": False,
    "num_gpus": 0,
    # Ray asks a cloud metadata address about any TPU that it finds.
    "resources": {"TPU": 0},
    "object_store_memory": 200 << 20,
}

if not os.environ.get("RAY_ADDRESS"):
    os.environ.update(SETTINGS)


@contextlib.contextmanager
def node_environment() -> Iterator[None]:
    """The environment in which to start nodes.

    Even with usage statistics off, a head node asks three clouds' metadata addresses where it is,
    unless ~/ray_bootstrap_config.yaml tells it. So the nodes get a home folder that has one.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        changes = {
            "HOME": home,
            "XDG_CACHE_HOME": platformdirs.user_cache_dir(),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
            ),
        }
        with mock.patch.dict(os.environ, changes):
            yield


@contextlib.contextmanager
def cluster(cpus: int) -> Iterator[None]:
    """The cluster that RAY_ADDRESS names, or else a new one of one node with `cpus` CPUs."""
    import ray

    if os.environ.get("RAY_ADDRESS"):
        with ray.init(runtime_env={"working_dir": str(Path(__file__).parent)}):
            yield
    else:
        with node_environment(), ray.init("local", num_cpus=cpus, **NODE):
            yield

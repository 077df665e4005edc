"""The routes of `timelane serve` on Ray Serve, with several replicas of an embedding model.

    python examples/ray_service.py --replicas 2
    curl localhost:8000/v1/embeddings --json '{"input": ["one sentence", "another"]}'

It starts Ray on this machine, unless RAY_ADDRESS names a cluster.
"""

import argparse
import contextlib
import signal

import local_ray  # isort: split

from ray import serve

from timelane.ray import replica_device
from timelane.serving import Limits, create_app
from timelane.text import Embedder


def application(model: str, replicas: int, cpus: int):
    def build():
        """Each replica calls this, and so loads the model on a device of its own size."""
        device = replica_device()
        return create_app({model: Embedder(model, device=device)}, device=device)

    @serve.deployment(
        num_replicas=replicas,
        max_ongoing_requests=Limits().max_requests,
        ray_actor_options={"num_cpus": cpus},
    )
    @serve.ingress(build)
    class Embeddings:
        pass

    return Embeddings.bind()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each replica")
    options = parser.parse_args()
    if min(options.replicas, options.cpus) < 1:
        parser.error("--replicas and --cpus must be at least 1")

    with local_ray.cluster(options.replicas * options.cpus):
        serve.start(http_options={"host": "127.0.0.1", "port": options.port})
        serve.run(application(options.model, options.replicas, options.cpus), name="embeddings")
        with contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"Serving on http://127.0.0.1:{options.port}. Ctrl-C stops it.", flush=True)
            while True:
                signal.pause()
        serve.delete("embeddings")


if __name__ == "__main__":
    main()

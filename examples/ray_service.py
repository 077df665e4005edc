"""The embedding service on Ray Serve, with several replicas of the model.

    python examples/ray_service.py --replicas 2
    curl localhost:8000 --json '{"texts": ["one sentence", "another"]}'

It starts Ray on this machine, unless RAY_ADDRESS names a cluster.
"""

import argparse
import asyncio
import contextlib
import signal

import local_ray  # isort: split

from embedding_service import Query
from encoder import Encoder, load_encoder
from pydantic import ValidationError
from ray import serve
from starlette.responses import JSONResponse

import timelane.ray


@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
class Front:
    """Turns texts into tokens, and sends those to whichever replica of the model Serve picks."""

    def __init__(self, model, tokenize):
        self.model, self.tokenize = model, tokenize

    async def __call__(self, request):
        try:
            query = Query.model_validate_json(await request.body())
        except ValidationError as error:
            return JSONResponse({"detail": [each["msg"] for each in error.errors()[:5]]}, 422)
        tokens = await asyncio.to_thread(self.tokenize, query.texts)
        vectors = await self.model.remote(*tokens, priority=int(query.urgent))
        return JSONResponse({"vectors": vectors.tolist()})


def application(encoder: Encoder, replicas: int, cpus: int):
    model = timelane.ray.deployment(
        encoder.module,
        name="encoder",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
    )
    return Front.bind(model, encoder.tokenize)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each replica")
    options = parser.parse_args()
    if min(options.replicas, options.cpus) < 1:
        parser.error("--replicas and --cpus must be at least 1")

    encoder = load_encoder()
    with local_ray.cluster(options.replicas * options.cpus):
        serve.start(http_options={"host": "127.0.0.1", "port": options.port})
        serve.run(application(encoder, options.replicas, options.cpus), name="embeddings")
        with contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"Serving on http://127.0.0.1:{options.port}. Ctrl-C stops it.", flush=True)
            while True:
                signal.pause()
        serve.delete("embeddings")


if __name__ == "__main__":
    main()

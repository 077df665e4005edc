"""Embed a corpus with Ray Data, into Parquet files with the columns row, text and vector.

    python examples/ray_embed_corpus.py reviews.csv vectors/ --workers 2

It starts Ray on this machine, unless RAY_ADDRESS names a cluster.
"""

import argparse
import asyncio
import sys
from pathlib import Path

import local_ray  # isort: split

import ray
from corpus import READERS, CorpusError, read_texts

from timelane.ray import replica_device
from timelane.text import Embedder


class Embed:
    """Each worker makes one, and so loads the model on a device of its own size."""

    def __init__(self, model: str, truncate: bool) -> None:
        self.embedder, self.truncate = Embedder(model, device=replica_device()), truncate

    def __call__(self, batch):
        vectors = asyncio.run(self.embedder.embed(batch["text"], truncate=self.truncate))
        return {**batch, "vector": vectors}


def embed(texts: list[str], model: str, workers: int, cpus: int, truncate: bool = False):
    rows = [{"row": number, "text": text} for number, text in enumerate(texts)]
    dataset = ray.data.from_items(rows, override_num_blocks=min(len(rows), 8 * workers))
    return dataset.map_batches(
        Embed,
        fn_constructor_args=[model, truncate],
        batch_size=256,
        batch_format="numpy",
        num_cpus=cpus,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a text, CSV, JSON or JSON Lines file")
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--column", default="text")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--format", choices=list(READERS), help="default: by suffix")
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    options = parser.parse_args()
    if min(options.workers, options.cpus) < 1:
        parser.error("--workers and --cpus must be at least 1")
    if options.output.exists():
        parser.error(f"{options.output} exists already")
    try:
        texts = list(read_texts(options.corpus, options.column, options.encoding, options.format))
        if not texts:
            raise CorpusError("it holds no texts")
    except (CorpusError, LookupError, OSError) as error:
        sys.exit(f"Cannot read {options.corpus}: {error}")

    # One CPU more, for writing.
    with local_ray.cluster(options.workers * options.cpus + 1):
        vectors = embed(texts, options.model, options.workers, options.cpus, options.truncate)
        vectors.write_parquet(str(options.output.resolve()))
    print(f"Wrote {len(texts)} vectors to {options.output}")


if __name__ == "__main__":
    main()

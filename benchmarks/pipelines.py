"""Pipelines beside their peers: a folder of images, and pure Python in worker processes.

    python benchmarks/pipelines.py [images] [processes] [--model resnet18.onnx] [--rounds N]

`make bench-pipelines` sets up PyTorch and SPDL, and runs both. A turn is a whole job, with the
start and the end of its workers, but the models are loaded beforehand.
"""

import argparse
import asyncio
import functools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from speed.contest import OURS, Result, hold, timed
from speed.machine import CORES
from speed.peers import EXPORTS, session

import timelane as tl

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from classify_images import DEVIATION, MEAN, load_classifier
from pictures import SIDE, decode

BROKEN_EVERY = 50


def in_turn(job):
    return timed(lambda: asyncio.to_thread(job))


def write_images(folder, count):
    """Of ImageNet's usual size, and with as much detail as makes its usual 110 kB."""
    generator, paths = np.random.default_rng(0), []
    for number in range(count):
        size = (500, 375) if number % 4 else (375, 500)
        coarse = Image.fromarray(generator.integers(0, 256, (9, 12, 3), "uint8")).resize(size)
        grain = generator.normal(0, 14, (*size[::-1], 1))
        paths.append(path := folder / f"{number}.jpg")
        Image.fromarray(np.clip(coarse + grain, 0, 255).astype("uint8")).save(path, quality=95)
        if number % BROKEN_EVERY == 7:
            path.write_bytes(path.read_bytes()[:200])
    return paths


def taking_bytes(path, folder):
    """The model with the scaling inside, as Timelane has it, so that the peers pass bytes too."""
    model = onnx.load(path)
    (given,) = model.graph.input
    start = onnx.parser.parse_graph(f"""
        start (uint8[batch, {SIDE}, {SIDE}, 3] bytes) => (float[batch, 3, {SIDE}, {SIDE}] scaled)
        <float[3, 1, 1] mean = {{{", ".join(map(str, MEAN))}}},
         float[3, 1, 1] deviation = {{{", ".join(map(str, DEVIATION))}}}> {{
            planes = Transpose<perm = [0, 3, 1, 2]>(bytes)
            floats = Cast<to = 1>(planes)
            centred = Sub(floats, mean)
            scaled = Div(centred, deviation)
        }}""")
    model.graph.CopyFrom(onnx.compose.merge_graphs(start, model.graph, [("scaled", given.name)]))
    onnx.save(model, joined := folder / "model.onnx")
    return joined


def decode_or_skip(path):
    try:
        return decode(path)
    except OSError:
        return None


def stack(images):
    return np.stack([each for each in images if each is not None])


def image_peers(paths, model, size=8):
    """Each loader feeds one session on all cores, or a single-threaded one for each core."""
    import torch
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, number):
            return decode_or_skip(paths[number])

    def classify(chosen, batch):
        (logits,) = chosen.run(None, {"bytes": np.asarray(batch)})
        odds = np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return list(zip(logits.argmax(axis=1), 1 / odds, logits, strict=True))

    def data_loader(chosen, runners):
        loader = torch.utils.data.DataLoader(
            Files(), size, num_workers=CORES, collate_fn=lambda b: torch.from_numpy(stack(b))
        )
        with ThreadPoolExecutor(runners) as pool:
            answers = pool.map(functools.partial(classify, chosen), loader)
            return [answer for batch in answers for answer in batch]

    def spdl(chosen, runners):
        flow = (
            PipelineBuilder()
            .add_source(paths)
            .pipe(decode_or_skip, concurrency=CORES, output_order="input")
            .aggregate(size)
            .pipe(stack)
            .pipe(functools.partial(classify, chosen), concurrency=runners, output_order="input")
            .add_sink(4)
            .build(num_threads=CORES + runners + 1)
        )
        with flow.auto_stop():
            return [answer for batch in flow for answer in batch]

    ways = {
        "all cores": (session(model, CORES), 1),
        "all cores, no spinning": (session(model, CORES, spin=False), 1),
        "a session a core": (session(model, 1), CORES),
    }
    return {
        f"{name} and onnxruntime, {how}": in_turn(functools.partial(job, *way))
        for name, job in (("DataLoader", data_loader), ("SPDL", spdl))
        for how, way in ways.items()
    }


async def images(options):
    classifier = load_classifier(options.model, options.precision)

    def ours():
        stages = tl.stage(decode, CORES, processes=not options.threads), classifier
        with tl.pipeline(paths, *stages, on_error="return") as results:
            return [result for result in results if not isinstance(result, OSError)]

    def agree(ours, theirs):
        """Below the highest precision, classes whose logits tie within its error may swap."""
        (chosen, chance), (best, their_chance, logits) = ours, theirs
        margin = 0 if options.precision == "highest" else 2e-3 * np.sqrt(np.mean(logits**2))
        assert logits[best] - logits[chosen] <= margin and abs(chance - their_chance) < 1e-3

    with tempfile.TemporaryDirectory() as name:
        paths = write_images(Path(name), options.images)
        peers = image_peers(paths, taking_bytes(options.model, Path(name)))
        peers = {name: peer for name, peer in peers.items() if options.peers in name}
        result = Result(f"JPEG files through {options.model.stem}", 1.2, "images", len(paths), {})
        yield await hold(result, {OURS: in_turn(ours)} | peers, agree, options.rounds, warm=True)


def churn(steps, seed):
    for _ in range(steps):
        seed = (seed * 1103515245 + 12345) % 2147483648
    return seed


async def processes(options):
    def ours(work, count):
        with tl.pipeline(range(count), tl.stage(work, CORES, processes=True)) as results:
            return list(results)

    def executor(work, count):
        with ProcessPoolExecutor(CORES) as pool:
            return list(pool.map(work, range(count)))

    def pool(work, count):
        with multiprocessing.Pool(CORES) as pool:
            return list(pool.imap(work, range(count)))

    jobs = {OURS: ours, "ProcessPoolExecutor.map": executor, "multiprocessing.Pool.imap": pool}
    for steps in (50_000, 5_000):
        work, count = functools.partial(churn, steps), options.steps * CORES // steps
        contenders = {name: in_turn(functools.partial(jobs[name], work, count)) for name in jobs}
        result = Result(f"Pure Python, {steps:,} steps an item", 0.9, "items", count, {})
        yield await hold(result, contenders, np.testing.assert_equal, options.rounds, warm=True)


async def main():
    rows = {"images": images, "processes": processes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}")
    parser.add_argument("--model", type=Path, default=EXPORTS / "resnet18.onnx")
    parser.add_argument("--threads", action="store_true", help="decode on threads, as SPDL does")
    parser.add_argument("--precision", default="highest", help="of Timelane's image model")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--peers", default="", help="only the image peers with this in their name")
    parser.add_argument("--steps", type=int, default=25_000_000, help="of Python, for each core")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each finalist")
    options = parser.parse_args()
    for name in options.rows or rows:
        async for result in rows[name](options):
            ours, theirs = (
                f"{result.items / result.median(each):,.1f} ±{result.spread(each):.0%}"
                for each in (OURS, result.best_peer)
            )
            print(
                f"| {result.work} | {ours} | {theirs}: {result.best_peer} | {result.ratio:.2f}x |"
            )


if __name__ == "__main__":
    asyncio.run(main())

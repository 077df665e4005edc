"""python benchmarks/gpu.py [ROW ...] [--adapter NAME] [--torch-device cuda] [--scale SHARE]

The GPU device beside eager PyTorch in float32 on the same card, behind a batcher that is tried at
several sizes. MiniLM has 64 callers with short queries, and ResNet-50 takes batches of 32.
"""

import argparse
import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers
from speed.contest import OURS, Result, close_to, closed_loop, hold
from speed.encoders import download, length_of, pad, queries

import timelane as tl

CALLERS, BATCH = 64, 32


def on_torch(model, device):
    """An async function from NumPy arrays to the first output, which runs on a thread."""
    model, thread = model.float().eval().to(device), ThreadPoolExecutor(1)

    @torch.inference_mode()
    def run(feed):
        return (
            model(**{k: torch.from_numpy(v).to(device) for k, v in feed.items()})[0].cpu().numpy()
        )

    return lambda feed: asyncio.get_running_loop().run_in_executor(thread, run, feed)


def batching(run, most):
    """Pads the calls that wait, up to `most` of them, into one."""
    waiting, workers = [], set()

    async def work():
        while waiting:
            batch, waiting[:] = waiting[:most], waiting[most:]
            states = await run(pad([feed for feed, _ in batch]))
            for row, (feed, future) in enumerate(batch):
                future.set_result(states[row : row + 1, : length_of(feed)])
        workers.clear()

    async def serve(feed):
        waiting.append((feed, future := asyncio.get_running_loop().create_future()))
        if not workers:
            workers.add(asyncio.ensure_future(work()))
        return await future

    return serve


def minilm(device, options):
    requests = queries(max(int(4096 * options.scale), 1))
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    run, module = (
        on_torch(model, options.torch_device),
        tl.compile(download("onnx/model.onnx"), device=device),
    )
    servers = {OURS: module.invoke} | {f"batches of {n}": batching(run, n) for n in (16, 32, 64)}
    contenders = {name: closed_loop(serve, requests, CALLERS) for name, serve in servers.items()}
    return Result(f"MiniLM, {CALLERS} callers", 1, "queries", len(requests), {}), contenders


def resnet(device, options):
    size = max(int(BATCH * options.scale), 1)
    images = np.random.default_rng(0).standard_normal((size, 3, 224, 224), "float32")
    requests = [{"pixel_values": images}] * max(int(16 * options.scale), 1)
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    module = tl.compile(model, images, device=device)
    servers = {OURS: module.invoke, "PyTorch": on_torch(model, options.torch_device)}
    contenders = {name: closed_loop(serve, requests, 2) for name, serve in servers.items()}
    return Result(
        f"ResNet-50, batches of {size}", 1, "images", size * len(requests), {}
    ), contenders


ROWS = {"minilm": minilm, "resnet": resnet}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--adapter", help="a part of its name")
    parser.add_argument("--torch-device", default="mps" if torch.mps.is_available() else "cuda")
    parser.add_argument("--scale", type=float, default=1, help="less work, for a slow adapter")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    with tl.Device("gpu", adapter=options.adapter) as device:
        print(
            f"{device.backend.adapter}, and PyTorch {torch.__version__} on {options.torch_device}"
        )
        for name in options.rows or ROWS:
            result, contenders = ROWS[name](device, options)
            asyncio.run(hold(result, contenders, close_to(2e-3), max(options.rounds, 2)))
            rate = result.items / result.median(OURS)
            print(f"{result.work}: {rate:.1f} a second, {result.ratio:.2f}x {result.best_peer}")


if __name__ == "__main__":
    main()

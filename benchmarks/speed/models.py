"""The rows for whole models of many families, each with one caller and with eight."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

import timelane as tl

from . import encoders
from .contest import OURS, Race, Result, closed_loop, hold_together
from .machine import is_held_to_avx2
from .peers import EXPORTS, WORK, onnxruntime_peers, openvino_peers
from .precisions import first, narrow_contenders

CALLERS = (1, 8)
UNSUITED = {1: ("a worker a core", "throughput hint"), 8: ()}
"""Set-ups that give each call one core, which cannot win with one caller."""
TURN_SECONDS, LEAST_CALLS = 0.5, 6
"""A turn has as many calls as take about this long, but at least 6, and one for each caller."""
OCR = WORK.parent / "wheels" / "rapidocr_onnxruntime" / "models"
SILERO = WORK.parent / "wheels" / "silero_vad" / "data" / "silero_vad.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * max(np.abs(theirs).max(), 1e-3))


@dataclass(frozen=True)
class Model:
    title: str
    path: Callable[[], Path | str]
    feed: Callable[[np.random.Generator], dict[str, Any]]
    agree: Callable[[Any, Any], None] = close
    """Compares first outputs."""
    is_bert: bool = False
    is_transformer: bool = False
    is_float32: bool = True
    is_tiny: bool = False
    """Most of an awaited peer's time is then the trip to its thread."""


def noise(name, *shape):
    return lambda random: {name: random.standard_normal(shape, "float32")}


def classifier(title, name, **traits):
    feed = noise("pixel_values", 1, 3, 224, 224)
    return Model(title, lambda: EXPORTS / f"{name}.onnx", feed, **traits)


def printed(height, width):
    """Lines of text. On noise, these models give results so small that no error means much."""

    def feed(random):
        page = Image.new("RGB", (width, height), (235, 230, 220))
        for top in range(4, height - 20, 60):
            line = f"Invoice {random.integers(1000)} is due on Friday"
            ImageDraw.Draw(page).text((6, top), line, (20, 20, 30), ImageFont.load_default(30))
        return {"x": np.asarray(page, "float32").transpose(2, 0, 1)[None].copy() / 127.5 - 1}

    return feed


def sound(random):
    state = np.zeros((2, 1, 128), "float32")
    return noise("input", 1, 576)(random) | {"state": state, "sr": np.array(16000)}


def phonemes(random):
    """With both scales of noise at 0, every runtime makes the same speech."""
    scales = np.array([0, 1, 0], "float32")
    ids = np.random.default_rng(0).integers(1, 100, (1, 60))
    return {"input": ids, "input_lengths": np.array([60]), "scales": scales}


def minilm(title, file, agree, **traits):
    def feed(random):
        return encoders.feed_of(random.integers(1000, 30000, (1, 32)))

    return Model(
        title, lambda: encoders.download(f"onnx/{file}.onnx"), feed, agree, is_bert=True, **traits
    )


MODELS = {
    "mobilenetv3": classifier("MobileNetV3-Large", "mobilenetv3_large_100"),
    "mobilenetv2": classifier("MobileNetV2", "mobilenetv2_100"),
    "efficientnet": classifier("EfficientNet-B0", "efficientnet_b0"),
    "regnet": classifier("RegNetY-800MF", "regnety_008"),
    "densenet": classifier("DenseNet-121", "densenet121"),
    "resnet18": classifier("ResNet-18", "resnet18"),
    "resnet50": classifier("ResNet-50", "resnet50"),
    "convnext": classifier("ConvNeXt-Tiny", "convnext_tiny"),
    "deit": classifier("DeiT-Tiny", "deit_tiny_patch16_224", is_transformer=True),
    "detector": Model(
        "PP-OCRv4 detector, 480x640",
        lambda: OCR / "ch_PP-OCRv4_det_infer.onnx",
        printed(480, 640),
    ),
    "recogniser": Model(
        "PP-OCRv4 recogniser, 48x320",
        lambda: OCR / "ch_PP-OCRv4_rec_infer.onnx",
        printed(48, 320),
    ),
    "silero": Model("Silero VAD, 576 samples", lambda: SILERO, sound, is_tiny=True),
    "whisper": Model(
        "Whisper tiny's encoder, 30 s",
        lambda: EXPORTS / "whisper_encoder.onnx",
        noise("input_features", 1, 80, 3000),
        is_transformer=True,
    ),
    "piper": Model("Piper, 60 phonemes", lambda: hf_hub_download(*PIPER), phonemes),
    "minilm": minilm("MiniLM, 32 tokens", "model", close, is_transformer=True),
    "minilm-int8": minilm(
        "MiniLM int8, 32 tokens",
        "model_quantized",
        lambda a, b: encoders.similar_hidden(a, [b]),
        is_float32=False,
    ),
}


def row(model):
    async def results(rounds):
        path, random = model.path(), np.random.default_rng(0)
        module, feeds = tl.compile(path), [model.feed(random) for _ in range(2)]
        for feed in feeds * 2:
            started = time.perf_counter()
            await module.invoke(feed)
        calls = max(TURN_SECONDS / (time.perf_counter() - started), LEAST_CALLS)

        def agree(ours, theirs):
            model.agree(first(ours), theirs[0])

        peers = openvino_peers(path, feeds[0])
        if not is_held_to_avx2():
            peers |= onnxruntime_peers(path)
        if model.is_bert and not is_held_to_avx2():
            peers |= onnxruntime_peers(encoders.fused(path), label="onnxruntime (fused offline)")
        for serve in peers.values():
            await asyncio.gather(*map(serve, feeds))
        kinds, errors = {}, {}
        if model.is_float32:
            kinds, errors = await narrow_contenders(module, path, feeds[0], model.is_transformer)
        narrow_serves = {name: serve for each in kinds.values() for name, serve in each.items()}
        races = []
        for callers in CALLERS:
            count = math.ceil(calls / callers) * callers
            requests = [feeds[number % 2] for number in range(count)]
            result = Result(model.title, 1.0, "calls", count, {}, callers=callers, errors=errors)
            result.in_mean = model.is_float32 and not model.is_tiny
            serves = {OURS: module.invoke} | {
                name: serve
                for name, serve in (peers | narrow_serves).items()
                if not name.endswith(UNSUITED[callers])
            }
            contenders = {name: closed_loop(s, requests, callers) for name, s in serves.items()}
            narrow = {
                kind: [name for name in each if name in serves] for kind, each in kinds.items()
            }
            races.append(Race(result, contenders, narrow))
        await hold_together(races, agree, rounds, warm=True)
        for race in races:
            yield race.result

    return results

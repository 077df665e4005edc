"""Whole jobs in libraries that are built on onnxruntime, written as their own manuals show.

Each function loads a library's models, and gives a job. A job takes a size, from 1 up, and gives
the library's results as a list of strings and arrays.
"""

import functools
import io
import json
import pickle
import textwrap
import threading
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

EXPORTS = Path(__file__).parents[1] / "build" / "models"
PROSE = " ".join(topics["execmodel"].replace("*", "").replace("=", "").split())
PROSE = PROSE.encode("ascii", "ignore").decode()
SENTENCES = [f"{sentence}." for sentence in PROSE.split(". ") if len(sentence) < 200]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@functools.cache
def page(lines):
    image = Image.new("RGB", (720, 60 + 44 * lines), "white")
    text = "\n".join(textwrap.wrap(PROSE, 48)[:lines])
    ImageDraw.Draw(image).text((24, 24), text, "black", ImageFont.load_default(26), spacing=18)
    return image


def rapidocr():
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})

    def read(size):
        found = engine(np.asarray(page(2 * size)))
        return [*found.txts, found.boxes, np.array(found.scores)]

    return read


@functools.cache
def register_minilm():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    source, file = ModelSource(hf=name), "onnx/model.onnx"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, source, 384, model_file=file)
    for other in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        hf_hub_download(name, f"{other}.json")
    return name, Path(hf_hub_download(name, file)).parents[1]


def fastembed():
    from fastembed import TextEmbedding

    name, folder = register_minilm()
    model = TextEmbedding(name, specific_model_path=str(folder))
    return lambda size: list(model.embed(SENTENCES[: size * size]))


def magika():
    from magika import Magika

    model, picture, archive = Magika(), io.BytesIO(), io.BytesIO()
    page(2).save(picture, "png")
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr(zipfile.ZipInfo("prose.txt"), PROSE)
    files = [
        *(Path(module.__file__).read_bytes() for module in (textwrap, pickle)),
        *(PROSE.encode(), json.dumps(SENTENCES).encode(), picture.getvalue(), archive.getvalue()),
    ]

    def identify(size):
        found = [model.identify_bytes(file[: 300 * size**3]) for file in files]
        return [*(str(each.output.label) for each in found), np.array([f.score for f in found])]

    return identify


def piper():
    from piper import PiperVoice, SynthesisConfig

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE))
    # The two runtimes draw different noise, so there is none.
    plain = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def speak(size):
        text = " ".join(PROSE.split()[2 : 2 + 6 * size])
        return [chunk.audio_float_array for chunk in voice.synthesize(text, plain)]

    return speak


@functools.cache
def speech():
    """Some seconds of it with pauses, at 16 kHz."""
    pause = np.zeros(16000, np.float32)
    sound = np.concatenate([part for chunk in piper()(3) for part in (pause, chunk)])
    places = np.arange(0, len(sound), 22050 / 16000)
    return np.interp(places, np.arange(len(sound)), sound).astype(np.float32)


def silero_vad():
    import copy

    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), speech()

    def detect(size):
        audio = torch.from_numpy(np.tile(sound, size))
        own = copy.copy(model)  # It holds the state of one stream, and shares the session.
        return [
            json.dumps(get_speech_timestamps(audio, own)),
            own(audio[20000:20512], 16000).numpy(),
        ]

    return detect


def optimum(use_io_binding=False):
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    folder, lock = EXPORTS / "optimum", threading.Lock()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForSequenceClassification.from_pretrained(folder, use_io_binding=use_io_binding)

    def rerank(size):
        passages = SENTENCES[: size * size]
        with lock:  # Setting its padding is not safe from several threads.
            inputs = tokenizer(
                ["what is a scope?"] * len(passages), passages, padding=True, return_tensors="pt"
            )
        return [model(**inputs).logits.numpy()]

    return rerank


def optimum_generate(use_io_binding=False):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = EXPORTS / "smollm2_optimum"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=use_io_binding)

    def generate(size):
        inputs = tokenizer(" ".join(SENTENCES[:size]), return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=4 * size, do_sample=False, pad_token_id=0)
        return [tokenizer.decode(tokens[0])]

    return generate


JOBS = {
    job.__name__: job
    for job in (rapidocr, fastembed, magika, piper, silero_vad, optimum, optimum_generate)
}

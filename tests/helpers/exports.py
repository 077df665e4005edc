"""Exports four pretrained PyTorch models to ONNX: `python tests/helpers/exports.py FOLDER`.

It needs torch, transformers and timm, which nothing else here does. A model that is already in
the folder is left alone.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers


class Call(torch.nn.Module):
    """`function(model, *inputs)`, as a module that the exporter can take."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def import_timm():
    # timm imports torchvision for its data loaders, and the CPU build of torch has none to match.
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    absent = [f"torchvision{part}" for part in parts if not find_spec("torchvision")]
    sys.modules.update({name: MagicMock() for name in absent})
    import timm

    for name in absent:
        del sys.modules[name]
    return timm


def resnet18():
    model = import_timm().create_model("resnet18.a1_in1k", pretrained=True)
    return model, {"pixel_values": (torch.randn(2, 3, 224, 224), {0: "batch"})}, ["logits"]


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": (torch.randn(2, 3, 224, 224), {0: "batch"})}
    return Call(model, lambda model, pixels: model(pixels).logits), inputs, ["logits"]


def whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.randn(2, 80, 3000), {0: "batch"})}
    return Call(model, lambda model, mel: model(mel)[0]), inputs, ["last_hidden_state"]


def distilgpt2():
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    names = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]

    def step(model, ids, mask, positions, *past):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = model(ids, cache, attention_mask=mask, position_ids=positions, use_cache=True)
        layers = output.past_key_values.layers
        return output.logits, *(part for layer in layers for part in (layer.keys, layer.values))

    tokens = {0: "batch", 1: "length"}
    inputs = {
        "input_ids": (torch.randint(0, 50257, (2, 3)), tokens),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), tokens),
    }
    for name in names:
        inputs[f"past_key_values.{name}"] = (torch.randn(2, 12, 5, 64), {0: "batch", 2: "past"})
    return Call(model, step), inputs, ["logits", *(f"present.{name}" for name in names)]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for describe in (resnet18, distilgpt2, vit, whisper_encoder):
        path = folder / f"{describe.__name__}.onnx"
        if path.exists():
            continue
        print(f"exporting {path}", flush=True)
        model, inputs, outputs = describe()
        unfinished = path.with_suffix(".part")
        torch.onnx.export(
            model.eval(),
            tuple(example for example, _ in inputs.values()),
            unfinished,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
            opset_version=17,
            dynamo=False,
        )
        unfinished.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

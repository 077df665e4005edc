"""Exports the image models of the speed table: `python benchmarks/speed/exports.py FOLDER`.

It needs torch and timm. Weights are seeded random numbers, which take as long to multiply as
trained ones. A model that is already in the folder is left alone.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch

ARCHITECTURES = (
    *("mobilenetv3_large_100", "convnext_tiny", "resnet50", "mobilenetv2_100"),
    *("efficientnet_b0", "regnety_008", "densenet121", "deit_tiny_patch16_224"),
)


def import_timm():
    """timm imports torchvision for its data loaders, and the CPU build of torch has none."""
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    absent = [] if find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    sys.modules.update({name: MagicMock() for name in absent})
    import timm

    for name in absent:
        del sys.modules[name]
    return timm


@torch.no_grad()
def imitate_training(model):
    """Give every scale and bias a value of its own, and batch norms the statistics of their input.

    Otherwise activations fade to subnormal numbers, and an exporter merges the equal vectors.
    """
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += torch.rand_like(parameter) / 5
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    timm = import_timm()
    for name in ARCHITECTURES:
        path = folder / f"{name}.onnx"
        if path.exists():
            continue
        print(f"exporting {path}", flush=True)
        torch.manual_seed(0)
        torch.onnx.export(
            imitate_training(timm.create_model(name)),
            (torch.randn(1, 3, 224, 224),),
            path.with_suffix(".part"),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
        path.with_suffix(".part").rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

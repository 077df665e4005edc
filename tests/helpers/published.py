"""Makes models in the forms that people publish, with the tools that they use.

`python tests/helpers/published.py FOLDER [NAME ...]` makes those that the folder lacks, each as
FOLDER/NAME/model.onnx. It runs in the environment that `make exports` sets up for those tools.
"""

import functools
import logging
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = ("input_ids", "attention_mask", "token_type_ids")


def run_module(python, *arguments):
    """With -P, or transformers would take this project's kernels/ for the package of that name."""
    subprocess.run([python, "-P", "-m", *arguments], check=True)


def with_optimum(repository, task, target, file="model.onnx"):
    """Optimum needs an older transformers, so it has an environment beside the models' folder."""
    python = target.parents[2] / "optimum" / "bin" / "python"
    run_module(python, "optimum.exporters.onnx", "-m", repository, "--task", task, target.parent)
    (target.parent / file).rename(target)


def with_dynamo(target):
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()
    torch.onnx.export(
        model,
        kwargs={name: torch.ones(2, 8, dtype=torch.int64) for name in TOKENS},
        f=target,
        output_names=["logits"],
        dynamic_shapes={name: {0: "batch", 1: "length"} for name in TOKENS},
        external_data=False,
        verbose=False,
    )


def with_genai(precision, target):
    options = ["-m", CHAT, "-o", target.parent, "-p", precision, "-e", "cpu"]
    options += ["-c", target.parents[1] / "downloads", "--extra_options", "hf_token=false"]
    run_module(sys.executable, "onnxruntime_genai.models.builder", *options)


def optimised(source, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 12, 384).save_model_to_file(str(target))


def float16(source, target):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def without_value_info(source):
    """The quantisers infer shapes anew, and fail where dynamo's notes of them disagree."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    return model


def dynamic_int8(source, target):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(without_value_info(source), target, extra_options=options)


def static_int8(samples, source, target, **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = staticmethod(functools.partial(next, iter(samples()), None))

    quantization.quantize_static(
        without_value_info(source),
        target,
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        **options,
    )


def four_bit(source, target, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        without_value_info(source),
        block_size=32,
        **options,
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def token_samples():
    for ids in np.random.default_rng(0).integers(1000, 20000, (8, 1, 32)):
        ids[:, 0], ids[:, -1] = 101, 102
        yield dict(zip(TOKENS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def image_samples():
    for image in np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32):
        yield {"pixel_values": image}


def table():
    from sklearn.datasets import make_classification

    rows, labels = make_classification(5000, 20, n_informative=10, n_classes=3, random_state=0)
    return rows.astype(np.float32), labels


def forest(target):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = table()
    model = RandomForestClassifier(100, random_state=0).fit(rows, labels)
    onnx.save(to_onnx(model, rows[:1]), target)


def boosted(library, target):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = {"xgboost": xgboost.XGBClassifier(), "lightgbm": lightgbm.LGBMClassifier(verbose=-1)}
    convert = getattr(onnxmltools, f"convert_{library}")
    inputs = [("X", FloatTensorType([None, 20]))]
    onnx.save(convert(model[library].fit(*table()), initial_types=inputs), target)


partial, FORMAT = functools.partial, quantization.QuantFormat
FORMS = {
    "optimised": optimised,
    "int8": dynamic_int8,
    "qdq": partial(static_int8, token_samples, op_types_to_quantize=["MatMul", "Gemm"]),
    "float16": float16,
    "nbits": partial(four_bit, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")),
    "int4": partial(four_bit, quant_format=FORMAT.QDQ),
}
RECIPES = {
    "optimum": (partial(with_optimum, RERANKER, "text-classification"),),
    "dynamo": (with_dynamo,),
    **{f"{base}_{n}": (form, base) for base in ("optimum", "dynamo") for n, form in FORMS.items()},
    "optimum_optimised_int8": (dynamic_int8, "optimum_optimised"),
    "resnet50": (partial(with_optimum, "microsoft/resnet-50", "image-classification"),),
    "resnet50_qdq": (partial(static_int8, image_samples), "resnet50"),
    "resnet50_qlinear": (
        partial(static_int8, image_samples, quant_format=FORMAT.QOperator),
        "resnet50",
    ),
    "smollm2": (partial(with_genai, "fp32"),),
    "smollm2_nbits": (partial(with_genai, "int4"),),
    "smollm2_optimum": (partial(with_optimum, CHAT, "text-generation-with-past"),),
    "t5_merged": (
        partial(
            with_optimum,
            "google-t5/t5-small",
            "text2text-generation-with-past",
            file="decoder_model_merged.onnx",
        ),
    ),
    "whisper_merged": (
        partial(
            with_optimum,
            "openai/whisper-tiny",
            "automatic-speech-recognition-with-past",
            file="decoder_model_merged.onnx",
        ),
    ),
    "forest": (forest,),
    "xgboost": (partial(boosted, "xgboost"),),
    "lightgbm": (partial(boosted, "lightgbm"),),
}
"""For each name, what makes the model, and the model that it starts from."""


def make(folder, name):
    if not (folder / name).exists():
        recipe, *bases = RECIPES[name]
        sources, draft = [make(folder, base) for base in bases], folder / f"{name}.part"
        print(f"making {folder / name}", flush=True)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        recipe(*sources, draft / "model.onnx")
        draft.rename(folder / name)
    return folder / name / "model.onnx"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for wanted in sys.argv[2:] or RECIPES:
        make(Path(sys.argv[1]), wanted)

"""Loads whichever kind of text model a folder or a repository holds."""

from typing import Any

from .. import CompileError, Device
from ..models.files import ModelFiles, Source
from .classifier import Classifier
from .config import ModelConfig
from .embedder import Embedder
from .exports import export_advice
from .generator import Generator
from .model import TextModel
from .recipe import MODEL_FILE
from .reranker import Reranker, SeveralScores

_OTHER_HEADS = {
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "ForImageClassification": "image-classification",
    "ForMultipleChoice": "multiple-choice",
    "ForObjectDetection": "object-detection",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
}
"""Architectures that do none of the four jobs, by their ending, with optimum's task for each."""


def load_any(source: Source, file: str | None, device: Device | None, **options: Any) -> TextModel:
    try:
        return kind_of(source, file)(source, file, device, **options)
    except SeveralScores:  # transformers leaves two labels with the usual names out of config.json.
        return Classifier(source, file, device, **options)


def kind_of(source: Source, file: str | None) -> type[Classifier | Embedder | Generator | Reranker]:
    files = ModelFiles(source, file)
    config = ModelConfig(files)
    architecture = config.architecture
    if architecture.endswith("ForSequenceClassification"):
        return Classifier if len(config.settings.get("id2label", dict, {})) > 1 else Reranker
    if files.find("modules.json"):
        return Reranker if files.json(MODEL_FILE).get("model_type") == "CrossEncoder" else Embedder
    for ending, task in _OTHER_HEADS.items():
        if architecture.endswith(ending):
            found = files.ending_in(".onnx")
            raise CompileError(
                f"{files.name} is a {architecture}, which does not embed, rerank, classify or "
                "generate. To serve it with tensors for its inputs and outputs, name its ONNX file"
                + (f": {files.source(found[0])}" if found else f". {export_advice(files, task)}")
            )
    generates = files.find("genai_config.json") or files.find("generation_config.json")
    if generates or architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return Generator
    return Embedder

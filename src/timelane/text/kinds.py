"""Tells which kind of text model a folder or a repository holds."""

from .. import CompileError
from .config import ModelConfig
from .embedder import Embedder
from .exports import export_advice
from .files import ModelFiles, Source
from .generator import Generator
from .recipe import MODEL_FILE
from .reranker import Reranker

_OTHER_HEADS = {
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "ForImageClassification": "image-classification",
    "ForMultipleChoice": "multiple-choice",
    "ForObjectDetection": "object-detection",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
}
"""Architectures that do none of the three jobs, by their ending, with optimum's task for each."""


def kind_of(source: Source, file: str | None) -> type[Embedder | Reranker | Generator]:
    files = ModelFiles(source, file)
    architecture = ModelConfig(files).architecture
    if architecture.endswith("ForSequenceClassification"):
        return Reranker
    if files.find("modules.json"):
        return Reranker if files.json(MODEL_FILE).get("model_type") == "CrossEncoder" else Embedder
    for ending, task in _OTHER_HEADS.items():
        if architecture.endswith(ending):
            found = files.ending_in(".onnx")
            raise CompileError(
                f"{files.name} is a {architecture}, which does not embed, rerank or generate. "
                "To serve it with tensors for its inputs and outputs, name its ONNX file"
                + (f": {files.source(found[0])}" if found else f". {export_advice(files, task)}")
            )
    generates = files.find("genai_config.json") or files.find("generation_config.json")
    if generates or architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return Generator
    return Embedder

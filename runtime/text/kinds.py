"""Tells which kind of text model a folder or a repository holds."""

from .embedder import Embedder
from .files import ModelFiles, Source
from .generator import Generator
from .reranker import Reranker


def kind_of(source: Source, file: str | None) -> type[Embedder | Reranker | Generator]:
    files = ModelFiles(source, file)
    architecture = "".join(files.settings("config.json").get("architectures") or ())
    if architecture.endswith("ForSequenceClassification"):
        return Reranker
    if files.path("modules.json"):
        return Embedder
    generates = files.path("genai_config.json") or files.path("generation_config.json")
    if generates or architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return Generator
    return Embedder

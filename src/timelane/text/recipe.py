"""What sentence-transformers' files say is done to a text before the model, and after it."""

import posixpath
import re
from typing import Any, NamedTuple

from .. import CompileError
from ..models.files import ModelFiles
from ..models.settings import Settings
from ..support import hub
from .config import as_limit

MODEL_FILE = "config_sentence_transformers.json"
_MODEL_NO_EFFECT = ("__version__", "keep_in_fp32_modules", "requirements", "similarity_fn_name")
_TRANSFORMER_FILES = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_TRANSFORMER_NO_EFFECT = (
    "backend",
    "module_output_name",
    "unpad_inputs",
    # These act only in encode_query and encode_document.
    "document_length",
    "query_expansion",
    "query_length",
)
_LOADING_NO_EFFECT = ("attn_implementation", "dtype", "torch_dtype", "trust_remote_code")
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
"""The tasks that are supported, and what the model gives for each."""
_FORMAT_WORD = re.compile(r"onnx|ort|quantized|q\d?|u?int\d|fp\d\d|o\d")
_CHECKPOINTS = (
    "adapter_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "training_args.bin",
)


class Listed(NamedTuple):
    """An entry of modules.json."""

    kind: str
    folder: str


class Recipe:
    """`model_type` is sentence-transformers' class for it, such as "CrossEncoder".

    With None, its files are not read, and nothing is done.
    """

    def __init__(self, files: ModelFiles, model_type: str | None) -> None:
        self.files = files
        settings = files.settings(MODEL_FILE) if model_type else Settings({}, files.name)
        # Cross-encoders had no modules until they had a model_type, so any others are left over.
        is_modular = model_type == "SentenceTransformer" or "model_type" in settings
        listed = [self._listed(entry) for entry in files.json("modules.json", list) if is_modular]
        if listed and listed[0].kind != "Transformer":
            raise unsupported_module(files, listed[0].kind)
        self.has_modules, self.modules = bool(listed), listed[1:]
        self._read_model(settings, model_type)
        folder = listed[0].folder if listed else ""
        # The other names are from before 2021, when the model had a folder of its own.
        names = _TRANSFORMER_FILES if folder else _TRANSFORMER_FILES[:1]
        paths = [posixpath.join(folder, name) for name in names]
        found = next(filter(files.find, paths), None) if is_modular else None
        self.message_formats: list[str | None] = [None]
        """The ways to try of giving the model its texts. None is as they are. In a message for the
        chat template, a "flat" content is a str, and a "structured" one is a list of parts."""
        self._read_transformer(files.settings(found) if found else Settings({}, files.name))
        if model_type == "CrossEncoder" and not listed:
            self.message_formats = ["flat", "structured", None]

    def _listed(self, entry: object) -> Listed:
        match entry:
            case {"type": str(name), **others} if isinstance(others.get("path", ""), str):
                # A class from elsewhere may do anything, whatever it is called.
                is_standard = name.startswith("sentence_transformers.")
                folder = str(others.get("path", ""))
                if not posixpath.isabs(folder) and ".." not in folder:
                    return Listed(name.rpartition(".")[2] if is_standard else name, folder)
        raise CompileError(f"modules.json of {self.files.name} has the entry {entry!r:.200}")

    def _read_model(self, settings: Settings, model_type: str | None) -> None:
        if (saved := settings.get("model_type", str)) not in (None, model_type):
            raise CompileError(f"{self.files.name} is a {saved}, and not a {model_type}")
        named = settings.section("prompts")
        names = ("query", "document", *settings.get("prompts", dict, {}))
        self.prompts = {name: named.get(name, str, "") for name in names}
        default = settings.get("default_prompt_name", str)
        if default is not None and default not in self.prompts:
            raise settings.refusal("default_prompt_name", "is not among its prompts")
        self.prompt = self.prompts[default] if default else ""
        self.dimensions = settings.size("truncate_dim")
        self.activation = settings.get("activation_fn", str)
        settings.refuse_unread(_MODEL_NO_EFFECT)

    def _read_transformer(self, settings: Settings) -> None:
        settings.require("transformer_task", *_OUTPUTS)
        self.task = settings.get("transformer_task", str, "feature-extraction")
        self.lower_case = settings.get("do_lower_case", bool, False)
        self.tokenizer_overrides: dict[str, Any] = {
            **settings.section("processor_kwargs").values,
            **settings.section("tokenizer_args").values,
        }
        for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
            settings.section(name).refuse_unread(_LOADING_NO_EFFECT)

        processing = settings.section("processing_kwargs")
        text, template = processing.section("text"), processing.section("chat_template")
        text.require("truncation", True, "longest_first")
        text.require("padding", True, "longest")
        text.require("add_special_tokens", True)
        limits = (
            text.size("max_length"),
            as_limit(self.tokenizer_overrides.get("model_max_length")),
            as_limit(settings.size("max_seq_length")),
        )
        self.max_length = next(filter(None, limits), None)
        self.template_variables = {
            "add_generation_prompt": template.get("add_generation_prompt", bool, False)
        }
        template.require("restore_suffix", True)
        text.refuse_unread(("pad_to_multiple_of",))
        template.refuse_unread()
        processing.refuse_unread(("audio", "image", "video"))

        modalities = settings.section("modality_config")
        way = modalities.section("message" if "message" in modalities else "text")
        way.require("method", "forward")
        way.require("method_output_name", _OUTPUTS[self.task])
        if "message" in modalities:
            way.require("format", "flat", "structured")
            self.message_formats = [way.get("format", str, "flat")]
        way.refuse_unread()
        settings.refuse_unread(_TRANSFORMER_NO_EFFECT)


def unsupported_module(files: ModelFiles, kind: str) -> CompileError:
    return CompileError(f"{files.name} has a {kind} module, which is not supported")


def with_modules(files: ModelFiles) -> ModelFiles:
    """`files`, or else those of its original: ONNX copies on the hub often lack modules.json."""
    if files.repository is None or files.find("modules.json"):
        return files
    card = files.repository.card()
    match card.get("base_model"):
        case str(base) | [str(base)] if hub.is_repository(hub.PREFIX + base):
            pass
        case _:
            return files
    relation = card.get("base_model_relation")
    if relation not in (None, "quantized") or (relation is None and _was_trained(files, card)):
        return files
    try:
        original = ModelFiles(hub.PREFIX + base)
        modules = Recipe(original, "SentenceTransformer").modules
    except CompileError as error:
        raise CompileError(
            f"{files.name} does not say how it pools, and its original cannot be used: {error}"
        ) from error
    # Weights are right only for the very model that they were trained with.
    is_namesake = _words(base) == _words(files.repository.id)
    has_weights = any(module.kind in ("Dense", "LayerNorm") for module in modules)
    return original if modules and (relation or is_namesake or not has_weights) else files


def _words(repository: str) -> list[str]:
    """Those of its name, less any for a file format."""
    words = re.split(r"[-_]", posixpath.basename(repository).lower())
    return [word for word in words if not _FORMAT_WORD.fullmatch(word)]


def _was_trained(files: ModelFiles, card: dict[str, Any]) -> bool:
    """A model card names a `base_model` both for a copy and for a model that was tuned from it."""
    return "generated_from_trainer" in str(card.get("tags")) or any(map(files.has, _CHECKPOINTS))

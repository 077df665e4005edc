"""A model's config.json and tensors, which must all be used or be known to change no answer."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

import timelane as tl

from .files import ModelFiles, Source
from .settings import Settings

Width = Literal["int8", "int4"]

USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
ENDINGS = (".safetensors", ".safetensors.index.json")

_IDLE_SETTINGS = re.compile(
    "|".join(
        (
            # Where the model came from, and how it was stored or loaded.
            r"_.*|architectures|model_type|(torch_)?dtype|name_or_path|model_name|is_llama_config",
            r"transformers(_version|\.js_config)|unsloth_.*|(attn|torch)_implementation|torchscript",
            r"use_(cache|bfloat16|flash_attn|flash_attention_2)|cache_implementation|tf_legacy_loss",
            r"output_(past|attentions|hidden_states|scores)|return_dict.*|chunk_size_feed_forward",
            r"deterministic_flash_attn|reference_compile|pretraining_tp|tie_weights_",
            # Training.
            r".*(dropout|pdrop).*|initializer_.*|gradient_checkpointing|finetuning_task",
            r"sinusoidal_pos_embds|sparse_pred.*|repad_logits_with_grad|decoder_bias",
            # BERT's first release wrote these, and nothing has read them since.
            r"directionality|pooler_(fc_size|num_attention_heads|num_fc_layers|size_per_head|type)",
            # For tokenizers, sentence-transformers and pipelines, and not for the network.
            r".*_token_ids?|tokenizer_class|sentence_transformers|sbert_ce_.*|task_specific_params",
            r"id2label|label2id|num_labels|problem_type|prefix|language",
            r"(is_)?matryoshka(_dimensions)?",
            # Older releases of transformers wrote their defaults for generation here.
            r"(max|min)_length|num_(beams|beam_groups|return_sequences)|temperature|top_[kp]",
            r"do_sample|early_stopping|typical_p",
            r"(diversity|length|repetition)_penalty|(encoder_)?no_repeat_ngram_size",
        )
    )
)
_BUFFERS = r".*\.(position_ids|token_type_ids|rotary_emb\.inv_freq)"
"""Older releases of transformers saved these, which follow from the settings."""
_BODY = re.compile(r"^((bert|distilbert|language_model|model|mpnet|roberta)\.)+")
_IN_A_LAYER = re.compile(r"\blayers?\.\d+\.")


def find_checkpoint(files: ModelFiles) -> str | None:
    """The safetensors file or index that `files` chooses, or else the usual one."""
    if files.file is None:
        return next(filter(files.has, USUAL_NAMES), None)
    name = posixpath.normpath(files.file)
    return name if name.endswith(ENDINGS) and files.has(name) else None


class Checkpoint:
    """`source` is a folder, or else "[hf:]owner/name[@revision]". `file` chooses its weights.

    Tensors go by their names within the model's body, so without a prefix such as "bert.".
    `weights` quantises the matrices of its layers.
    """

    def __init__(
        self, source: Source | ModelFiles, file: str | None = None, weights: Width | None = None
    ) -> None:
        files = source if isinstance(source, ModelFiles) else ModelFiles(source, file)
        if weights not in (None, "int8", "int4"):
            raise tl.InputError(f'weights= is None, "int8" or "int4", but got {weights!r}')
        if (found := find_checkpoint(files)) is None:
            raise tl.CompileError(f"{files.name} has no {files.file or USUAL_NAMES[0]}")
        if not files.find("config.json"):
            raise tl.CompileError(f"{files.name} has no config.json")
        if files.find("adapter_config.json"):
            raise tl.CompileError(
                f"{files.name} has adapter_config.json, and adapters are not applied. Merge it "
                "into the weights, as PEFT's merge_and_unload does"
            )
        self.name, self.weights = files.name, weights
        self._config: dict[str, Any] = files.json("config.json")
        self.model_type = files.settings("config.json").get("model_type", str, "")
        self._tensors = tl.parameters(files.source(found))
        self._stored_names: dict[str, str] = {}
        for stored in self._tensors:
            name = _BODY.sub("", stored).replace("Norm.gamma", "Norm.weight")
            name = name.replace("Norm.beta", "Norm.bias")
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise tl.CompileError(f"{self.name} has both {other} and {stored}")
        self._unused = set(self._stored_names)
        self._quantized: dict[str, Any] = {}

    def settings(self, defaults: Mapping[str, Any]) -> Settings:
        """Those of the text model. A default applies where a setting is absent, but not null."""
        place, config = f"config.json of {self.name}", self._config
        if "text_config" in config:
            outer = Settings(config, place)
            outer.get("text_config", dict)
            images = r"vision_config|mm_tokens_per_image|.*_token_index|tie_word_embeddings"
            refuse_unread(outer, images)
            config = config["text_config"] or {}
        return Settings({**defaults, **config}, place)

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def array(self, name: str, *shape: int) -> Any:
        """The tensor as it is stored, which must have this shape."""
        if name not in self:
            raise tl.CompileError(f"{self.name} lacks the tensor {name}")
        array = self._tensors[stored := self._stored_names[name]]
        if array.shape != shape:
            raise tl.CompileError(
                f"the tensor {stored} of {self.name} has the shape {array.shape}, "
                f"but config.json calls for {shape}"
            )
        if not (array.dtype.kind == "f" or array.dtype.name == "bfloat16"):
            raise tl.CompileError(f"the tensor {stored} of {self.name} is {array.dtype}, not float")
        self._unused.discard(name)
        return array

    def tensor(self, name: str, *shape: int) -> Any:
        """As float32. A traced function widens only the elements that it reads."""
        return tl.asarray(self.array(name, *shape), np.float32)

    def linear(self, name: str, x: Any, width: int, has_bias: bool = True) -> Any:
        """PyTorch's `Linear`, to `width` features."""
        matrix = self.tensor(f"{name}.weight", width, x.shape[-1])
        x = x @ self._quantized.get(f"{name}.weight", matrix).T
        return x + self.tensor(f"{name}.bias", width) if has_bias else x

    def quantize(self, head: str | None = None) -> None:
        """Round the layers' matrices as `weights` asks, and the vocabulary's `head` to int8."""
        if self.weights is None:
            return
        arrays = {name: self._tensors[stored] for name, stored in self._stored_names.items()}
        in_layers = {
            name: array
            for name, array in arrays.items()
            if array.ndim == 2 and _IN_A_LAYER.search(name) and not name.startswith("vision")
        }
        self._quantized = tl.quantize(in_layers, self.weights)
        if head in arrays:
            self._quantized |= tl.quantize({head: arrays[head]}, "int8")

    def refuse_unused(self, idle: str) -> None:
        """`idle` matches the names of the tensors that belong to some other task."""
        for name in sorted(self._unused):
            if not re.fullmatch(f"{_BUFFERS}|{idle}", name):
                raise tl.CompileError(
                    f"{self.name} has the tensor {self._stored_names[name]}, which a "
                    f"{self.model_type} model with its config.json does not use"
                )


def refuse_unread(settings: Settings, idle: str = "") -> None:
    """`idle` matches the names of further settings that change no answer."""
    names = settings.values
    settings.refuse_unread(
        [n for n in names if _IDLE_SETTINGS.fullmatch(n) or re.fullmatch(idle, n)]
    )


def label_count(settings: Settings) -> int:
    return len(settings.get("id2label", dict, {})) or settings.size("num_labels") or 2

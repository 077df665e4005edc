"""Applies tokenizer_config.json to tokenizer.json, as transformers does when it loads the two."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..models.files import ModelFiles
from ..models.settings import Settings
from .config import as_limit
from .tokens import Side

Json = dict[str, Any]

NO_EFFECT = frozenset(
    {
        # Where the tokenizer came from, and how it was loaded.
        *("_commit_hash", "_from_auto", "auto_map", "backend", "cache_dir", "device_map", "dtype"),
        *("files_loaded", "force_download", "from_slow", "full_tokenizer_file", "is_local"),
        *("local_files_only", "merges_file", "name_or_path", "processor_class", "revision"),
        *("special_tokens_map_file", "subfolder", "tokenizer_file", "torch_dtype", "use_fast"),
        *("transformers_version", "trust_remote_code", "verbose", "vocab_file", "vocab_size"),
        *("fast_tokenizer_files", "max_model_input_sizes", "model_type", "tokenizer_type"),
        *("bos_token_id", "eos_token_id", "mask_token_id", "pad_token_id", "unk_token_id"),
        # Padding, offsets and arguments of one call, which transformers does not take from here.
        *("max_length", "pad_to_multiple_of", "pad_token_type_id", "padding", "padding_side"),
        *("return_attention_mask", "return_tensors", "return_token_type_ids", "stride"),
        *("trim_offsets", "truncation", "truncation_strategy", "add_special_tokens"),
        # tokenizer.json has what follows from these, and is what counts.
        *("add_bos_token", "add_eos_token", "add_prefix_space", "clean_text", "do_basic_tokenize"),
        *("do_lower_case", "errors", "extra_ids", "keep_accents", "legacy", "never_split"),
        *("remove_space", "sp_model_kwargs", "spaces_between_special_tokens", "split_by_punct"),
        *("strip_accents", "tokenize_chinese_chars", "unk_id", "vocab_type", "wordpieces_prefix"),
        *("use_default_system_prompt", "fix_mistral_regex"),
        # About chats. Messages are always sanitised, and answers are not parsed.
        *("response_schema", "response_template", "sanitize_control_tokens", "tool_parser_type"),
    }
)

_CLASS_OF_MODEL = {
    "bert": "Bert",
    "distilbert": "Bert",
    "electra": "Bert",
    "gpt2": "GPT2",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
"""For files that name no class."""
_BERT_CLASSES = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "MPNet")
_BYTE_LEVEL_CLASSES = ("Bart", "CodeGen", "Deberta", "GPT2", "GPTNeoX", "Longformer", "Roberta")
_CLASSES_WITH_TYPE_IDS = (
    "Bert",
    "ConvBert",
    "Deberta",
    "DebertaV2",
    "Electra",
    "FNet",
    "MobileBert",
)
_TOKEN_LISTS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    """`overrides` take the place of the file's own settings."""

    def __init__(self, files: ModelFiles, model_type: str, overrides: Mapping[str, Any]) -> None:
        saved = files.settings("tokenizer_config.json")
        values = saved.values
        if "added_tokens_decoder" not in saved:
            values = values | files.json("special_tokens_map.json")
        self.settings = settings = Settings({**values, **overrides}, saved.place)
        self._model_type = model_type
        named = settings.get("tokenizer_class", str, _CLASS_OF_MODEL.get(model_type, ""))
        self.class_name = named.removesuffix("Fast").removesuffix("Tokenizer")

        lengths = [as_limit(settings.take(name)) for name in ("model_max_length", "max_len")]
        self.max_length = lengths[0] or lengths[1]
        settings.require("truncation_side", "left", "right")
        self.splits_special_tokens = settings.get("split_special_tokens", bool, False)
        self.cleans_up_spaces = settings.get("clean_up_tokenization_spaces", bool, False)
        self.control_tokens = settings.get("chat_control_tokens", list)
        self.chat_template = settings.take("chat_template")
        if (inputs := settings.get("model_input_names", list)) is not None:
            self.has_type_ids = "token_type_ids" in inputs
        else:
            self.has_type_ids = self.class_name in ("", *_CLASSES_WITH_TYPE_IDS)
        self.named_tokens: dict[str, str] = {}
        """By their role, such as "eos_token"."""
        self._special_tokens = list(self._read_special_tokens())
        numbered = settings.get("added_tokens_decoder", dict, {})
        self._added_tokens = [
            self._token("added_tokens_decoder", numbered[number])
            for number in sorted(numbered, key=lambda digits: (len(digits), digits))
        ]
        settings.refuse_unread(NO_EFFECT)

    def side(self, spec: Json) -> Side:
        saved = (spec.get("truncation") or {}).get("direction", "right").lower()
        return "left" if self.settings.get("truncation_side", str, saved) == "left" else "right"

    def apply(self, spec: Json) -> None:
        """Change `spec`, which is what tokenizer.json holds."""
        self._add_tokens(spec)
        if self.class_name in _BERT_CLASSES:
            for normalizer in components(spec.get("normalizer"), "BertNormalizer"):
                normalizer["lowercase"] = self.settings.get("do_lower_case", bool, True)
                normalizer["strip_accents"] = self.settings.get("strip_accents", bool)
                chinese = self.settings.get("tokenize_chinese_chars", bool, True)
                normalizer["handle_chinese_chars"] = chinese
        elif self.class_name in _BYTE_LEVEL_CLASSES and "add_prefix_space" in self.settings:
            for level in components(spec.get("pre_tokenizer"), "ByteLevel"):
                level["add_prefix_space"] = self.settings.get("add_prefix_space", bool)
        elif self.class_name == "XLMRoberta" and "add_prefix_space" in self.settings:
            adds = self.settings.get("add_prefix_space", bool)
            for metaspace in components(spec.get("pre_tokenizer"), "Metaspace"):
                metaspace.pop("add_prefix_space", None)  # The older name.
                metaspace["prepend_scheme"] = "always" if adds else "never"
        elif (self.class_name, self._model_type) == ("Llama", "llama"):
            self._place_prefix_space(spec)

    def _place_prefix_space(self, spec: Json) -> None:
        """Llama's older files put a space after every special token, which `legacy` now decides."""
        if not spec["model"].get("byte_fallback") or "piece_normalizer" in spec:
            return
        scheme = "always" if self.settings.get("legacy", bool, False) else "first"
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme
            if self.settings.get("add_prefix_space", bool, True)
            else "never",
            "split": False,
        }

    def _read_special_tokens(self) -> Iterator[Json]:
        settings = self.settings
        named = {
            role: settings.take(role)
            for role, token in settings.values.items()
            if role.endswith("_token") and isinstance(token, str | dict)
        }
        listed = []
        for name in _TOKEN_LISTS:
            if isinstance(settings.take(name), dict):
                named |= settings.get(name, dict, {})
            else:
                listed += [self._token(name, token) for token in settings.get(name, list, [])]
        for role, token in named.items():
            yield (entry := self._token(role, token))
            self.named_tokens[role] = entry["content"]
        yield from listed

    def _token(self, setting: str, token: object) -> Json:
        given = {"content": token} if isinstance(token, str) else token
        if not (isinstance(given, dict) and isinstance(given.get("content"), str)):
            raise self.settings.refusal(setting, "holds something that is not a token")
        return {"content": given["content"], **{flag: bool(given.get(flag)) for flag in _FLAGS}}

    def _add_tokens(self, spec: Json) -> None:
        """The library ignores `id`: it takes the vocabulary's, or else the next free one."""
        added = {token["content"]: token for token in spec.get("added_tokens") or ()}
        for token in self._added_tokens:
            added.setdefault(token["content"], {"id": 0}).update(token)
        for token in self._special_tokens:
            added.setdefault(token["content"], token | {"id": 0, "special": True})
        spec["added_tokens"] = [token for content, token in added.items() if content]


def components(component: Json | None, kind: str) -> Iterator[Json]:
    """The normalisers or pre-tokenisers of one kind, in a component that may be a sequence."""
    if component is not None:
        if component.get("type") == kind:
            yield component
        for part in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from components(part, kind)


def normalize_first(spec: Json, step: Json) -> None:
    normalizer = spec.get("normalizer") or {"normalizers": []}
    steps = normalizer.get("normalizers", [normalizer])
    spec["normalizer"] = {"type": "Sequence", "normalizers": [step, *steps]}

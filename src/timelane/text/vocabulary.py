"""Makes what tokenizer.json would hold, for older models that have only their vocabulary."""

from .. import CompileError
from ..models.files import ModelFiles
from .tokenizer_config import Json, TokenizerConfig

_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("cls", "mask", "pad", "sep", "unk")}
_ROBERTA_TOKENS = {"cls": "<s>", "mask": "<mask>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>"}


def tokenizer_spec(files: ModelFiles, config: TokenizerConfig) -> Json:
    if files.find("tokenizer.json"):
        spec: Json = files.json("tokenizer.json")
        return spec
    if config.class_name in ("Bert", "DistilBert") and (text := files.text("vocab.txt")):
        words = text.removesuffix("\n").split("\n")
        return _word_piece(_Vocabulary(files, config, _BERT_TOKENS, words))
    if config.class_name == "Roberta" and files.find("vocab.json") and files.find("merges.txt"):
        vocabulary = _Vocabulary(files, config, _ROBERTA_TOKENS, files.json("vocab.json"))
        return _byte_pairs(vocabulary, files.text("merges.txt") or "")
    raise CompileError(
        f"{files.name} has no tokenizer.json. transformers writes one with "
        "AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
    )


class _Vocabulary:
    """`usual` has the special tokens by role, for those that `config` does not name."""

    def __init__(
        self, files: ModelFiles, config: TokenizerConfig, usual: Json, words: list[str] | Json
    ) -> None:
        self.ids = words if isinstance(words, dict) else {word: n for n, word in enumerate(words)}
        self.special: Json = {r: config.named_tokens.get(f"{r}_token", t) for r, t in usual.items()}
        if lacking := [self.special[r] for r in ("cls", "sep") if self.special[r] not in self.ids]:
            raise CompileError(f"the vocabulary of {files.name} lacks {lacking[0]}")
        self._added = files.json("added_tokens.json")

    def ends(self) -> Json:
        return {role: [self.special[role], self.ids[self.special[role]]] for role in ("cls", "sep")}

    def added_tokens(self) -> list[Json]:
        added = dict.fromkeys(sorted(self._added, key=self._added.get), False)
        added |= dict.fromkeys(self.special.values(), True)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        return [
            {"id": 0, "content": token, "special": special, "normalized": not special, **flags}
            for token, special in added.items()
        ]


def _word_piece(vocabulary: _Vocabulary) -> Json:
    """`TokenizerConfig.apply` sets the normaliser's other options."""
    model = {"type": "WordPiece", "vocab": vocabulary.ids, "unk_token": vocabulary.special["unk"]}
    return {
        "added_tokens": vocabulary.added_tokens(),
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "post_processor": {"type": "BertProcessing", **vocabulary.ends()},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_pairs(vocabulary: _Vocabulary, merges: str) -> Json:
    options = {"add_prefix_space": False, "trim_offsets": True}
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return {
        "added_tokens": vocabulary.added_tokens(),
        "pre_tokenizer": {"type": "ByteLevel", **options},
        "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": pairs},
        "post_processor": {"type": "RobertaProcessing", **vocabulary.ends(), **options},
        "decoder": {"type": "ByteLevel", **options},
    }

"""What a model's config.json says about the length of a text and the positions of its tokens."""

from ..models.files import ModelFiles
from ..models.settings import Settings

UNLIMITED_LENGTH = 2**17
"""For an architecture that has no limit of its own, such as one with ALiBi."""
UNKNOWN_LENGTH = 512
"""For files that name no architecture and no limit."""
_NO_LENGTH = 10**9
"""transformers writes a larger number than this for a length that it does not know."""
_POSITION_COUNTS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_POSITIONS_AFTER_PADDING = frozenset(
    {
        "camembert",
        "data2vec-text",
        "ibert",
        "longformer",
        "luke",
        "mpnet",
        "roberta",
        "roberta-prelayernorm",
        "xlm-roberta",
        "xlm-roberta-xl",
        "xmod",
    }
)
_LONG_ROPE = ("longrope", "su")


def as_limit(value: object) -> int | None:
    """None for the values by which files say that there is no limit."""
    return int(value) if isinstance(value, int | float) and 0 < value < _NO_LENGTH else None


class ModelConfig:
    """Its other settings are built into the model's graph."""

    def __init__(self, files: ModelFiles) -> None:
        whole = files.settings("config.json")
        self.model_type = whole.get("model_type", str, "")
        self.architecture = "".join(map(str, whole.get("architectures", list, [])[:1]))
        self.settings = Settings(whole.values | whole.section("text_config").values, whole.place)
        """Those of the text model, which one that also takes images keeps in a section."""
        self.genai = files.settings("genai_config.json")
        self._rope = self.settings.section("rope_scaling") or self.settings.section(
            "rope_parameters"
        )
        self._rope_type = self._rope.take("rope_type") or self._rope.take("type")

    @property
    def padding_position(self) -> int | None:
        """RoBERTa and its kin give this position to padding, and count the others from the next."""
        if self.model_type not in _POSITIONS_AFTER_PADDING:
            return None
        return 1 if self.model_type == "mpnet" else self.settings.get("pad_token_id", int, 1)

    @property
    def positions(self) -> int | None:
        """The most tokens that the model has positions for."""
        counts = (as_limit(self.settings.take(name)) for name in _POSITION_COUNTS)
        count = next(filter(None, counts), None)
        if count and self.padding_position is not None:
            count -= self.padding_position + 1
        context = as_limit(self.genai.section("model").take("context_length"))
        return min(filter(None, (count, context)), default=None)

    @property
    def can_pass_positions(self) -> bool:
        """Rotary angles need no table. Exports lose the branch by which dynamic ones change."""
        is_rotary = "rope_theta" in self.settings or "rope_parameters" in self.settings
        return is_rotary and self._rope_type != "dynamic"

    def lowest_limit(self, *limits: int | None) -> int:
        default = UNLIMITED_LENGTH if self.model_type else UNKNOWN_LENGTH
        return min(filter(None, limits), default=default)

    @property
    def long_rope_switch(self) -> int | None:
        """With LongRoPE, a text of more tokens than this has other angles at every position."""
        rope = self._rope
        if self._rope_type not in _LONG_ROPE and (self.model_type, self._rope_type) != (
            "phi3",
            "yarn",
        ):
            return None
        if "long_factor" in rope and rope.take("long_factor") == rope.take("short_factor"):
            return None
        name = "original_max_position_embeddings"
        return self.settings.size(name) or rope.size(name)

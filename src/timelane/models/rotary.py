"""Rotary position embeddings (RoPE), and the ways of stretching them to longer texts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import timelane as tl

from .layers import FULL
from .settings import Settings

_ORIGINAL = "original_max_position_embeddings"


class Rotary:
    """For heads of `width` features, in a model with so many `positions`."""

    def __init__(self, rope: Settings, width: int, positions: int) -> None:
        self._rope, self._positions = rope, positions
        self._turned = int(width * rope.get("partial_rotary_factor", float, 1.0))
        if self._turned % 2 or not 0 < self._turned <= width:
            raise rope.refusal("partial_rotary_factor", f"must turn pairs of {width} features")
        self._theta = rope.positive("rope_theta")
        # Rounded as in transformers, since far positions multiply any difference.
        exponents = np.arange(0, self._turned, 2, dtype=np.float32) / np.float32(self._turned)
        self._frequencies = 1 / (self._theta ** exponents.astype(np.float64)).astype(np.float32)
        self._gain = 1.0
        self._for_length: Callable[[Any], Any] = lambda length: self._frequencies
        scalings = {
            "default": lambda: None,
            "dynamic": self._dynamic,
            "linear": self._linear,
            "llama3": self._llama3,
            "longrope": self._longrope,
            "yarn": self._yarn,
        }
        rope.require("rope_type", *scalings)
        scalings[rope.get("rope_type", str, "default")]()
        rope.refuse_unread(("finetuned", "type", _ORIGINAL))

    def at(self, start: Any, count: Any) -> Callable[[Any], Any]:
        """What turns the queries or keys of `count` tokens, from the position `start` on."""
        positions = (start + tl.arange(count)).astype(np.float32)
        angles = positions[:, None] * self._for_length(tl.asarray(start + count, np.float32))
        cos, sin = np.cos(angles) * self._gain, np.sin(angles) * self._gain
        half, turned = self._turned // 2, self._turned

        def turn(x: Any) -> Any:
            first, second, rest = x[..., :half], x[..., half:turned], x[..., turned:]
            parts = [first * cos - second * sin, second * cos + first * sin, rest]
            return np.concatenate(parts, -1)

        return turn

    def _linear(self) -> None:
        self._frequencies /= self._rope.positive("factor")

    def _dynamic(self) -> None:
        """NTK scaling: past the model's positions, theta grows with the text."""
        factor, turned = self._rope.positive("factor"), self._turned
        powers = -np.arange(0, turned, 2, dtype=np.float32) / max(turned - 2, 1)

        def for_length(length: Any) -> Any:
            stretch = 1 + factor * np.maximum(length / self._positions - 1, 0)
            return self._frequencies * stretch**powers

        self._for_length = for_length

    def _llama3(self) -> None:
        low, high = (self._rope.positive(f"{end}_freq_factor") for end in ("low", "high"))
        turns = self._original() * self._frequencies / (2 * math.pi)
        self._blend(self._rope.positive("factor"), (turns - low) / max(high - low, 1e-9))

    def _yarn(self) -> None:
        rope, turned = self._rope, self._turned
        factor = rope.positive("factor", self._positions / self._original())

        def pair_that_makes(turns: float) -> float:
            wavelength = self._original() / (turns * 2 * math.pi)
            return turned * math.log(wavelength) / (2 * math.log(self._theta))

        low = pair_that_makes(rope.positive("beta_fast", 32.0))
        high = pair_that_makes(rope.positive("beta_slow", 1.0))
        if rope.get("truncate", bool, True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, turned - 1)
        self._blend(factor, 1 - (np.arange(turned // 2) - low) / (high - low or 0.001))

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        above, below = rope.get("mscale", float), rope.get("mscale_all_dim", float)
        usual = gain(above) / gain(below) if above and below else gain(1)
        self._gain = rope.positive("attention_factor", usual)

    def _longrope(self) -> None:
        """A text that is longer than those of training has other angles at every position."""
        rope, original = self._rope, self._original()
        short, long = map(self._divided_by, ("short_factor", "long_factor"))
        self._for_length = lambda length: np.where(length > original, long, short)
        factor = max(rope.positive("factor", self._positions / original), 1)
        usual = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
        self._gain = rope.positive("attention_factor", usual)

    def _divided_by(self, name: str) -> Any:
        factors, count = self._rope.get(name, list, []), len(self._frequencies)
        if len(factors) != count or not all(type(n) in (int, float) and n > 0 for n in factors):
            raise self._rope.refusal(name, f"must be {count} positive numbers")
        return self._frequencies / np.array(factors, np.float32)

    def _original(self) -> int:
        return self._rope.size(_ORIGINAL) or self._positions

    def _blend(self, factor: float, kept: Any) -> None:
        """Slow each frequency by `factor`, but for the share of it that is `kept`."""
        kept = np.clip(kept, 0, 1).astype(np.float32)
        self._frequencies = self._frequencies / factor * (1 - kept) + self._frequencies * kept


def rotaries(
    settings: Settings, thetas: Mapping[str, str], width: int, scales_all: bool = True
) -> dict[str, Rotary]:
    """One for each type of layer. `thetas` names the setting that has the theta for each.

    transformers 5 writes `rope_parameters`, perhaps by type. Before, they were `rope_scaling`,
    which applies to sliding layers only if it `scales_all`, and some settings beside that.
    """
    positions, made = settings.count("max_position_embeddings"), {}
    newer, older = settings.section("rope_parameters"), settings.section("rope_scaling")
    for layer_type, theta in thetas.items():
        values = {"rope_theta": settings.take(theta)}
        values["partial_rotary_factor"] = settings.take("partial_rotary_factor")
        is_by_type = any(each in newer for each in thetas)
        values |= (newer.section(layer_type) if is_by_type else newer).values
        if scales_all or layer_type == FULL:
            values |= {"rope_type": older.take("type"), **older.values} if older else {}
        values[_ORIGINAL] = settings.take(_ORIGINAL) or values.get(_ORIGINAL)
        kind = values.get("rope_type") or values.get("type")
        is_renamed = settings.take("model_type") == "phi3" and kind in ("su", "yarn")
        values["rope_type"] = "longrope" if is_renamed else kind
        place = (older or newer or settings).place
        made[layer_type] = Rotary(Settings(values, place), width, positions)
    return made

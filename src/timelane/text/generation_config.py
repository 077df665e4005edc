"""What generation_config.json says about choosing tokens, as transformers reads it."""

import dataclasses
import math
from typing import Any

from .. import CompileError, InputError
from ..models.files import ModelFiles
from ..models.settings import Settings
from .config import ModelConfig
from .sampling import Bias, Sampling

_APPLIED = (
    *("bad_words_ids", "begin_suppress_tokens", "do_sample", "min_length", "min_new_tokens"),
    *("min_p", "no_repeat_ngram_size", "repetition_penalty", "sequence_bias", "stop_strings"),
    *("suppress_tokens", "temperature", "top_k", "top_p"),
)
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
}
"""With the values that ask for nothing. A setting that is named nowhere here is refused too."""
_UNSUPPORTED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_NO_EFFECT = frozenset(
    {
        *("_commit_hash", "_from_model_config", "transformers_version", "trust_remote_code"),
        # `max_tokens` takes their place.
        *("max_length", "max_new_tokens"),
        # What else is returned, and batches.
        *("num_return_sequences", "output_attentions", "output_hidden_states", "output_logits"),
        *("output_scores", "return_dict_in_generate", "pad_token_id", "batch_size"),
        # Only for beam search, or for a model with an encoder.
        *("decoder_start_token_id", "diversity_penalty", "early_stopping", "length_penalty"),
        # Ways to get the same tokens faster.
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("attn_implementation", "cache_config", "cache_implementation", "chunk_size"),
        *("compile_config", "continuous_batching_config", "disable_compile", "low_memory"),
        *("max_cache_len", "max_matching_ngram_size", "num_assistant_tokens"),
        *("num_assistant_tokens_schedule", "past_present_share_buffer", "prefill_chunk_size"),
        *("prompt_lookup_num_tokens", "speculation_type", "target_lookbehind", "use_cache"),
        "use_mtp",
        # The probabilities stay the same, and a logit that is not finite is an error.
        *("remove_invalid_values", "renormalize_logits"),
        # `seed` takes its place.
        "random_seed",
    }
)


class GenerationConfig:
    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        settings = _settings(files, config)
        self.start_ids = _special_ids(settings, config, "bos_token_id")
        self.stop_ids = _special_ids(settings, config, "eos_token_id")
        stops = settings.take("stop_strings") or []
        self.stop_strings = [stops] if isinstance(stops, str) else stops
        if not (isinstance(stops, str | list) and all(isinstance(s, str) and s for s in stops)):
            raise settings.refusal("stop_strings", "must hold text")

        temperature = settings.get("temperature", float, 1.0)
        try:
            self._sampling = Sampling(
                temperature=temperature if settings.get("do_sample", bool, True) else 0,
                top_k=max(settings.get("top_k", int, 0), 0),
                top_p=settings.get("top_p", float, 1.0),
                min_p=settings.get("min_p", float, 0.0),
                repetition_penalty=settings.get("repetition_penalty", float, 1.0),
                no_repeat_ngram_size=settings.get("no_repeat_ngram_size", int, 0),
                min_length=settings.get("min_length", int, 0),
                min_new_tokens=settings.get("min_new_tokens", int),
                begin_suppress_tokens=_ids(settings, "begin_suppress_tokens"),
                biases=self._biases(settings),
            )
        except InputError as error:
            raise CompileError(f"in {settings.place}, {error}") from None
        for name, idle in _UNSUPPORTED.items():
            if settings.take(name) not in (None, *idle):
                raise settings.refusal(name)
        self._sampling_refusals = [
            f"{settings.refusal(name)}. It does not matter with a temperature of 0"
            for name, idle in _UNSUPPORTED_IN_SAMPLING.items()
            if settings.take(name) not in (None, idle)
        ]
        settings.refuse_unread(_NO_EFFECT)

    def sampling(self, **options: Any) -> Sampling:
        """The model's own settings, less those of `options` that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        sampling = dataclasses.replace(self._sampling, **given)
        if self._sampling_refusals and not sampling.is_greedy:
            raise InputError(self._sampling_refusals[0])
        return sampling

    def _biases(self, settings: Settings) -> tuple[Bias, ...]:
        biases = [Bias((), token, -math.inf) for token in _ids(settings, "suppress_tokens")]
        for words in settings.get("bad_words_ids", list, []):
            if words not in ([token] for token in self.stop_ids):
                biases.append(_bias(settings, "bad_words_ids", [words, -math.inf]))
        pairs = settings.get("sequence_bias", list, [])
        return (*biases, *(_bias(settings, "sequence_bias", pair) for pair in pairs))


def _settings(files: ModelFiles, config: ModelConfig) -> Settings:
    if files.find("generation_config.json"):
        return files.settings("generation_config.json")
    if search := config.genai.section("search"):
        if not search.take("do_sample"):  # Then the builder has filled these with stand-ins.
            for name in ("do_sample", "temperature", "top_k", "top_p"):
                search.values.pop(name, None)
        return search
    known = (*_APPLIED, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING)
    return Settings({name: config.settings.take(name) for name in known}, config.settings.place)


def _special_ids(settings: Settings, config: ModelConfig, name: str) -> tuple[int, ...]:
    others = config.settings, config.genai.section("model")
    return _ids(settings, name) or tuple(token for other in others for token in _ids(other, name))


def _ids(settings: Settings, name: str) -> tuple[int, ...]:
    given = settings.take(name)
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in ids):
        raise settings.refusal(name, "must hold token ids")
    return tuple(token for token in ids if token >= 0)  # Some files write -1 for none.


def _bias(settings: Settings, name: str, pair: Any) -> Bias:
    match pair:
        case [[*before, last], int(amount) | float(amount)]:
            if all(type(token) is int and token >= 0 for token in (*before, last)):
                return Bias(tuple(before), last, amount)
    raise settings.refusal(name, "is not in the form that transformers saves")

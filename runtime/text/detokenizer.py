"""From generated tokens to the pieces of text that are safe to show."""

from collections.abc import Sequence

from tokenizers import CompiledTokenizer


class Detokenizer:
    """Holds back part of a character, and text that may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: CompiledTokenizer, context: Sequence[int], stops: Sequence[str]
    ) -> None:
        """`context` is the tokens just before. They decide, say, whether a space comes first."""
        self._tokenizer, self._stops = tokenizer, stops
        self._decoder = tokenizer.decode_stream(context, skip_special_tokens=True)
        self._held_tokens: list[int] = []
        self._held_text = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        if (text := self._decoder.step(token)) is None:
            self._held_tokens.append(token)
            return ""
        self._held_tokens.clear()
        return self._release(text)

    def flush(self) -> str:
        """What is held back, less a last character that is incomplete."""
        if self.is_stopped:
            return ""
        text = self._release(self._tokenizer.decode(self._held_tokens).rstrip("\ufffd"))
        return text + self._held_text

    def _release(self, new: str) -> str:
        text = self._held_text + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.is_stopped, self._held_text = True, ""
            return text[: min(found)]
        start = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self._held_text = text[start:]
        return text[:start]

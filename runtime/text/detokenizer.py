"""From generated tokens to the pieces of text that are safe to show."""

from collections.abc import Sequence

from tokenizers import CompiledTokenizer

REPLACEMENT = "\ufffd"
"""What bytes that are no whole character decode to."""
MAX_CONTEXT = 8


class Detokenizer:
    """Holds back part of a character, and text that may turn out to begin a stop string.

    The library's own stream decoder raises if a model writes a stray byte after a good one.
    """

    def __init__(
        self, tokenizer: CompiledTokenizer, prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        # The tokens before decide, say, whether the next one begins with a space.
        endings = (list(prompt[-count:]) for count in range(1, MAX_CONTEXT + 1))
        self._context = next(filter(self._is_whole, endings), [])
        self._held_tokens: list[int] = []
        self._held_text = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        self._held_tokens.append(token)
        if (text := self._held_as_text()).endswith(REPLACEMENT):
            return ""
        self._context = self._held_tokens if text else self._context + self._held_tokens
        self._held_tokens = []
        return self._release(text)

    def flush(self) -> str:
        """What is held back, less a last character that is incomplete."""
        if self.is_stopped:
            return ""
        return self._release(self._held_as_text().rstrip(REPLACEMENT)) + self._held_text

    def _is_whole(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        return bool(text) and REPLACEMENT not in text

    def _held_as_text(self) -> str:
        before, both = self._decode(self._context), self._decode(self._context + self._held_tokens)
        # With byte fallback, one bad byte spoils its whole run, and that may begin in the context.
        return both[len(before) :] if both.startswith(before) else self._decode(self._held_tokens)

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

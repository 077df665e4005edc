"""From generated tokens to the pieces of text that are safe to show."""

from collections.abc import Callable, Mapping, Sequence

REPLACEMENT = "\ufffd"
"""What bytes that are no whole character decode to."""
MAX_CONTEXT = 8
MAX_HELD = 8
_MOST_IN_PART_OF_A_CHARACTER = 3
_FIRST_SURROGATE = 0xD800


class Detokenizer:
    """Holds back part of a character, and text that may turn out to begin a stop string.

    `spelled` has the special tokens that the stop strings spell, by their ids. `decode` leaves out
    special tokens, so each of these is matched as a surrogate, which no decoded text holds.

    The library's own stream decoder raises if a model writes a stray byte after a good one.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        spelled: Mapping[int, str],
    ) -> None:
        self._decode = decode
        self._stand_ins = {token: chr(_FIRST_SURROGATE + n) for n, token in enumerate(spelled)}
        self._unseen = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stops = list(stops)
        for stop in stops if spelled else ():
            for token, spelling in spelled.items():
                stop = stop.replace(spelling, self._stand_ins[token])
            self._stops.append(stop)
        # The tokens before decide, say, whether the next one begins with a space.
        endings = (list(prompt[-count:]) for count in range(1, MAX_CONTEXT + 1))
        # A lone space decodes to nothing, but the space after it is then kept.
        blank = [] if decode(last := list(prompt[-MAX_CONTEXT:])) else last
        self._context = next(filter(self._is_whole, endings), blank)
        self._held_tokens: list[int] = []
        self._held_text = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        if token in self._stand_ins:
            return self._release(self._stand_ins[token])
        self._held_tokens.append(token)
        text = self._as_text(self._held_tokens)
        if not text.endswith(REPLACEMENT):
            return self._settle(len(self._held_tokens), text)
        if len(self._held_tokens) > MAX_HELD:
            # Only the last few can still become a character.
            for count in range(len(self._held_tokens) - _MOST_IN_PART_OF_A_CHARACTER, 0, -1):
                start = self._as_text(self._held_tokens[:count])
                if start + self._decode(self._held_tokens[count:]) == text:
                    return self._settle(count, start)
        return ""

    def flush(self) -> str:
        """What is held back, less a last character that is incomplete."""
        if self.is_stopped:
            return ""
        text = self._release(self._as_text(self._held_tokens).rstrip(REPLACEMENT))
        return text + self._held_text.translate(self._unseen)

    def _is_whole(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        return bool(text) and REPLACEMENT not in text

    def _as_text(self, tokens: list[int]) -> str:
        before, both = self._decode(self._context), self._decode(self._context + tokens)
        # With byte fallback, one bad byte spoils its whole run, and that may begin in the context.
        return both[len(before) :] if both.startswith(before) else self._decode(tokens)

    def _settle(self, count: int, text: str) -> str:
        """The first `count` tokens that are held come to `text`."""
        settled, self._held_tokens = self._held_tokens[:count], self._held_tokens[count:]
        self._context = settled if text else self._context[:MAX_CONTEXT] + settled
        return self._release(text)

    def _release(self, new: str) -> str:
        text = self._held_text + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.is_stopped, self._held_text = True, ""
            return text[: min(found)].translate(self._unseen)
        start = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self._held_text = text[start:]
        return text[:start].translate(self._unseen)

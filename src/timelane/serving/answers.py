"""The shapes in which each protocol sends generated text."""

from collections.abc import Sequence
from typing import Any

from ..text.stream import Logprob

Calls = Sequence[dict[str, Any]]
LOWEST_LOGPROB = -9999.0
"""What OpenAI writes for a token that cannot occur. JSON has no infinity."""


def _spelling(entry: Logprob) -> str:
    return entry.token.decode(errors="replace")


def _number(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)


class Completion:
    """The shapes of /v1/completions, for one choice."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._offset = 0

    def whole(self, text: str, calls: Calls) -> dict[str, Any]:
        return {"text": text}

    def chunk(self, text: str, calls: Calls, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def logprobs(self, entries: Sequence[Logprob]) -> dict[str, Any]:
        """For the choice's next tokens."""
        tokens, offsets = list(map(_spelling, entries)), []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": list(map(_number, entries)),
            "top_logprobs": [
                {_spelling(each): _number(each) for each in (*entry.top, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }

    @staticmethod
    def message(content: dict[str, Any]) -> Any:
        """What is sent for a response or an event."""
        return content


class Generation(Completion):
    """The shapes of Text Generation Inference, with only the text of each token."""

    @staticmethod
    def message(content: dict[str, Any]) -> Any:
        text = content["choices"][0]["text"]
        if "usage" in content:
            return [{"generated_text": text}]
        return {"index": 0, "token": {"id": None, "logprob": None, "special": False, "text": text}}


class Chat(Completion):
    """The shapes of /v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, text: str, calls: Calls) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message}

    def chunk(self, text: str, calls: Calls, is_first: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {"role": "assistant"} if is_first else {}
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return {"delta": delta if calls else delta | {"content": text}}

    def logprobs(self, entries: Sequence[Logprob]) -> dict[str, Any]:
        def described(entry: Logprob) -> dict[str, Any]:
            return {"token": _spelling(entry), "logprob": _number(entry), "bytes": [*entry.token]}

        content = [
            described(entry) | {"top_logprobs": list(map(described, entry.top))}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

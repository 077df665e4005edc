"""Answer several questions at once with a chat model, and show each answer as it grows.

    python examples/generate_text.py MODEL "Why is the sky blue?" "Name three rivers."

MODEL is a folder or a repository on the hub that has an ONNX file. Each stream is an ordinary
`async for`. Their steps are batched, so the weights are read once for all of them.
"""

import argparse
import asyncio
import sys
import time

from rich.console import Group
from rich.live import Live
from rich.text import Text

import timelane as tl
from timelane.text import Generator

QUESTIONS = [
    "Why do lighthouses flash?",
    "How do I start a good soup?",
    "Name three moons of Jupiter.",
    "Write one line about the last train of the night.",
]


async def answer_all(options: argparse.Namespace) -> None:
    generator = await Generator.load(options.model)
    texts = [Text.assemble((f"{text}\n", "bold"), end="\n\n") for text in options.questions]

    async def answer(question: str, text: Text) -> int:
        prompt = question if options.plain else [{"role": "user", "content": question}]
        stream = generator.stream(prompt, options.tokens, options.temperature, seed=options.seed)
        async for piece in stream:
            text.append(piece)
        return stream.completion_tokens

    started = time.perf_counter()
    with Live(Group(*texts), refresh_per_second=10):
        total = sum(await asyncio.gather(*map(answer, options.questions, texts)))
    rate = total / (time.perf_counter() - started)
    print(f"{total} tokens in {len(texts)} streams, {rate:.0f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=60, help="the most for each answer")
    parser.add_argument("--temperature", type=float, default=0, help="0 is greedy")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--plain", action="store_true", help="continue the texts, with no chat")
    try:
        asyncio.run(answer_all(parser.parse_args()))
    except tl.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

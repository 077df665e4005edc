"""python -m benchmarks.decoding [MODEL ...] [--rows ROW ...] [--rounds N]

SmolLM2-135M-Instruct with `carry="auto"`, beside onnxruntime, onnxruntime-genai and llama.cpp.
`make exports` makes the models. llama.cpp joins in if its `llama-batched-bench` is on the path,
and then also races SmolLM2-360M-Instruct from its checkpoint.
"""

import argparse
import asyncio
import gc
import json
import mmap
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import timelane as tl
from timelane import models

from .speed.contest import OURS, Result, Turn, hold
from .speed.machine import CORES
from .speed.peers import EXPORTS, WORK, session

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"smollm2_optimum": "F32", "smollm2": "F32", "smollm2_nbits": "Q4_0"}
"""Each export, with llama.cpp's name for its precision."""
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHECKPOINTS = {
    "360m_int4": (LARGER, {"weights": "int4"}, "Q4_0"),
    "360m_high": (LARGER, {"precision": "high"}, "BF16"),
}
"""These race only llama.cpp."""
ROWS = {
    "short": ("32 tokens of context", [32], 16),
    "long": ("1,000 tokens of context", [1000], 16),
    "prompt": ("a prompt of 256 tokens", [256], 0),
    "long-prompt": ("a prompt of 512 tokens", [512], 0),
    "streams": ("16 streams at 8 to 128 tokens", np.linspace(8, 128, 16, dtype=int).tolist(), 12),
}
"""The title, the length of each stream's prompt, and how many steps follow it."""
GROUPS, WIDTH, WORDS = 3, 64, 49152


def inputs_for(names, ids, mask, positions):
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: value for name, value in given.items() if name in names}


def next_inputs(names, held, ids):
    total = held + len(ids)
    mask = np.ones((1, total), np.int64)
    return inputs_for(names, ids[None], mask, np.arange(held, total)[None])


# Each of these opens a stream: an async function from some more tokens to the last one's logits.


def timelane_stream(module):
    stream, held = module.instance(), 0

    async def step(ids):
        nonlocal held
        logits = await stream.invoke(next_inputs(module.inputs, held, ids))
        held += len(ids)
        return logits[0, -1]

    return step


def cache_names(chosen):
    return [each.name for each in chosen.get_inputs() if each.name.startswith("past")]


def onnxruntime_stream(chosen, pool):
    names, pasts = {each.name for each in chosen.get_inputs()}, cache_names(chosen)
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    caches = [np.zeros((1, GROUPS, 0, WIDTH), np.float32)] * len(pasts)

    async def step(ids):
        feed = next_inputs(names, caches[0].shape[2], ids) | dict(zip(pasts, caches, strict=True))
        loop = asyncio.get_running_loop()
        logits, *caches[:] = await loop.run_in_executor(pool, chosen.run, outputs, feed)
        return logits[0, -1]

    return step


def genai_stream(genai, model, pool):
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=1100)
    generator = genai.Generator(model, params)

    def run(ids):
        generator.append_tokens(ids.astype(np.int32))
        return generator.get_logits()[0, -1]

    return lambda ids: asyncio.get_running_loop().run_in_executor(pool, run, ids)


def streaming(open_stream, texts, steps):
    """The steps after the prompts are timed, or else the prompts. All are fed the same tokens."""

    async def finish(step, tokens, logits):
        for token in tokens:
            logits = await step(token[None])
            logits.argmax()
        return logits

    async def turn():
        streams, started = [open_stream() for _ in texts], time.perf_counter()
        prompts = (text[: len(text) - steps] for text in texts)
        first = [await step(prompt) for step, prompt in zip(streams, prompts, strict=True)]
        started = time.perf_counter() if steps else started
        rests = (text[len(text) - steps :] for text in texts)
        answers = await asyncio.gather(*map(finish, streams, rests, first))
        return Turn(time.perf_counter() - started, answers)

    return turn


def padded_batch(chosen, texts, steps):
    """All streams as one batch that never changes, which is a batcher's best case.

    GroupQueryAttention takes padding on the right, and can write into a cache of full length.
    """
    names, pasts = {each.name for each in chosen.get_inputs()}, cache_names(chosen)
    in_place, lengths = "position_ids" not in names, np.array([len(t) - steps for t in texts])
    longest = lengths.max()
    mask = np.arange(longest) < lengths[:, None]
    mask = mask if in_place else mask[:, ::-1]
    prompts = np.zeros(mask.shape, np.int64)
    prompts[mask] = np.concatenate([text[:-steps] for text in texts])

    def run(ids, mask, positions, caches):
        binding = chosen.io_binding()
        for name, value in inputs_for(names, ids, mask.astype(np.int64), positions).items():
            binding.bind_cpu_input(name, np.ascontiguousarray(value))
        binding.bind_output("logits")
        for name, cache in zip(pasts, caches, strict=True):
            binding.bind_ortvalue_input(name, cache)
            present = name.replace("past_key_values", "present")
            if in_place:
                binding.bind_ortvalue_output(present, cache)
            else:
                binding.bind_output(present)
        chosen.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        if not in_place:  # Else the caches must stay, as they own their arrays.
            caches[:] = presents
        return logits.numpy()[:, -1].copy()

    async def turn():
        shape = len(texts), GROUPS, longest + steps if in_place else 0, WIDTH
        wrap, seen = onnxruntime.OrtValue.ortvalue_from_numpy, mask
        caches = [wrap(np.zeros(shape, np.float32)) for _ in pasts]
        run(prompts, mask, np.maximum(mask.cumsum(1) - 1, 0), caches)
        started = time.perf_counter()
        for step in range(steps):
            ids = np.array([[text[step - steps]] for text in texts])
            seen = np.pad(seen, ((0, 0), (0, 1)), constant_values=True)
            logits = await asyncio.to_thread(run, ids, seen, lengths[:, None] + step, caches)
            logits.argmax(1)
        return Turn(time.perf_counter() - started, list(logits))

    return turn


def gguf_file(repository, precision):
    """The model's weights with no tokenizer, which is all that llama.cpp's benchmark needs."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors import deserialize

    whole, path = (WORK / f"{Path(repository).name}-{each}.gguf" for each in ("F32", precision))
    if not whole.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        with open(hf_hub_download(repository, "config.json")) as file:
            config = json.load(file)
        writer = gguf.GGUFWriter(whole, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        with open(hf_hub_download(repository, "model.safetensors"), "rb") as file:
            for name, tensor in deserialize(file.read()):
                bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
                weight = bits.view(np.float32).reshape(tensor["shape"])
                writer.add_tensor(names.get_name(name, (".weight",)), weight)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    if not path.exists():
        command = ["llama-quantize", "--pure", whole, path, precision]
        subprocess.run(command, check=True, capture_output=True)
    return path


def llama_cpp(file, lengths, steps):
    """Its own benchmark, in which every stream has the mean length. It gives no logits to check.

    On a CPU, flash attention is faster for some rows and slower for others, so both compete.
    """
    counts = {"-npp": sum(lengths) // len(lengths), "-ntg": max(steps, 1), "-npl": len(lengths)}
    options = {"-m": file, "-t": CORES, "-c": 4096, "--output-format": "jsonl"} | counts
    command = ["llama-batched-bench", *(str(x) for pair in options.items() for x in pair)]

    async def turn(flash):
        done = subprocess.run([*command, "-fa", flash], check=True, capture_output=True, text=True)
        line = next(line for line in (done.stdout + done.stderr).splitlines() if '"t_tg"' in line)
        figures = json.loads(line[line.index("{") :])
        return Turn(figures["t_tg" if steps else "t_pp"], [None] * len(lengths))

    return {f"llama.cpp, flash attention {each}": partial(turn, each) for each in ("on", "off")}


def correlated(ours, theirs):
    """4-bit products round their other operand to bytes, each runtime in its own way."""
    assert theirs is None or np.corrcoef(ours, theirs)[0, 1] > 0.98


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


async def memory(module):
    """Chats of a 32-token prompt and 16 more, and then many streams of one token."""

    async def chat(step, prompt, count):
        for ids in (np.arange(prompt), *np.arange(count)[:, None]):
            await step(ids + 3)

    async def at_once(streams, prompt, count):
        steps = [timelane_stream(module) for _ in range(streams)]
        await asyncio.gather(*(chat(step, prompt, count) for step in steps))
        return steps

    await at_once(32, 32, 1)  # The memory that calls work in is kept for reuse.
    before, chats = resident_mb(), await at_once(32, 32, 16)
    print(f"{len(chats)} chats of 48 tokens add {resident_mb() - before:.0f} MB")
    del chats
    for _ in range(40):
        await at_once(25, 1, 0)
    print(f"After them and 1,000 more streams, {resident_mb() - before:.0f} MB are left")


async def sharing(module):
    """The time between one stream's tokens, alone and while others read long prompts."""

    async def gaps():
        step, times = timelane_stream(module), []
        for token in range(40):
            await step(np.array([token + 3]))
            times.append(time.perf_counter())
        return np.diff(times)

    async def prompts():
        while True:
            await timelane_stream(module)(np.arange(1000) + 3)

    alone, others = await gaps(), [asyncio.ensure_future(prompts()) for _ in range(2)]
    beside = await gaps() / np.median(alone)
    for task in others:
        task.cancel()
    print(f"Beside prompts a token takes {np.median(beside):.1f}x, and {beside.max():.1f}x at most")


CHECKS = {"memory": memory, "sharing": sharing}


async def race(name, rows, rounds):
    path = EXPORTS / name / "model.onnx"
    module = await tl.load(path, carry="auto")
    for row in [row for row in rows if row in CHECKS]:
        await CHECKS[row](module)
    wide, narrow = session(path, CORES), session(path, 1)
    worker, workers = ThreadPoolExecutor(1), ThreadPoolExecutor(CORES)
    openers = {OURS: lambda: timelane_stream(module)}
    openers["onnxruntime"] = lambda: onnxruntime_stream(wide, worker)
    if (path.parent / "genai_config.json").exists():
        import onnxruntime_genai as genai

        config = genai.Config(str(path.parent))
        threads = {"session_options": {"intra_op_num_threads": CORES}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        model = genai.Model(config)
        openers["onnxruntime-genai"] = lambda: genai_stream(genai, model, worker)
    for title, lengths, steps in (ROWS[row] for row in rows if row in ROWS):
        texts = [np.random.default_rng(n).integers(3, WORDS, n + steps) for n in lengths]
        contenders = {peer: streaming(opener, texts, steps) for peer, opener in openers.items()}
        if len(texts) > 1:
            each_core = streaming(lambda: onnxruntime_stream(narrow, workers), texts, steps)
            contenders["onnxruntime, a worker a core"] = each_core
            contenders["onnxruntime, one padded batch"] = padded_batch(wide, texts, steps)
        if shutil.which("llama-batched-bench"):
            contenders |= llama_cpp(gguf_file(REPOSITORY, MODELS[name]), lengths, steps)
        await report(f"{name}, {title}", contenders, len(texts) * steps or lengths[0], rounds)


async def race_checkpoint(name, rows, rounds):
    repository, options, precision = CHECKPOINTS[name]
    module = models.compile(repository, "text-generation", **options)
    for title, lengths, steps in (ROWS[row] for row in rows if row in ROWS):
        texts = [np.random.default_rng(n).integers(3, WORDS, n + steps) for n in lengths]
        contenders = {OURS: streaming(lambda: timelane_stream(module), texts, steps)}
        contenders |= llama_cpp(gguf_file(repository, precision), lengths, steps)
        await report(f"{name}, {title}", contenders, len(texts) * steps or lengths[0], rounds)


async def report(title, contenders, tokens, rounds):
    result = Result(title, 1.0, "tokens", tokens, {})
    await hold(result, contenders, correlated, rounds, warm=True)
    rates = (
        f"{peer} {tokens / result.median(peer):.0f} ±{result.spread(peer):.0%}"
        for peer in result.turns
    )
    print(f"{title}: {result.ratio:.2f}x. Tokens a second: {', '.join(rates)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"of {', '.join([*MODELS, *CHECKPOINTS])}"
    )
    parser.add_argument("--rows", nargs="+", choices=[*CHECKS, *ROWS], default=[*CHECKS, *ROWS])
    parser.add_argument("--rounds", type=int, default=5, help="turns for each finalist")
    options = parser.parse_args()
    has_llama_cpp = shutil.which("llama-batched-bench")
    for name in options.models or [*MODELS, *(CHECKPOINTS if has_llama_cpp else ())]:
        run = race if name in MODELS else race_checkpoint
        asyncio.run(run(name, options.rows, max(options.rounds, 2)))


if __name__ == "__main__":
    main()

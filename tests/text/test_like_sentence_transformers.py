"""Models that sentence-transformers saves with random settings give its answers, or are refused."""

import shutil
from random import Random

import anyio
import numpy as np
import pytest

library = pytest.importorskip("sentence_transformers")

import torch  # noqa: E402
from sentence_transformers.sentence_transformer import modules  # noqa: E402

import timelane as tl  # noqa: E402
from helpers import library_models as saved  # noqa: E402
from helpers.library_models import edit, random_text, seeds  # noqa: E402
from timelane.text import Embedder, Reranker  # noqa: E402
from timelane.text.kinds import kind_of  # noqa: E402

WIDTH = 16
POOLINGS = modules.Pooling.POOLING_MODES
ACTIVATIONS = ["Identity", "Tanh", "ReLU", "Sigmoid", "GELU", "SiLU"]
OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token",
    "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",
    "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens",
    "pooling_mode_lasttoken",
}
UNSUPPORTED = [
    ("processing_kwargs", {"text": {"add_special_tokens": False}}, "add_special_tokens"),
    ("processing_kwargs", {"text": {"padding": "max_length"}}, "padding"),
    ("config_args", {"hidden_act": "relu"}, "hidden_act"),
    ("tokenizer_name_or_path", "another", "tokenizer_name_or_path"),
]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def random_dense(random, width, new_width, **names):
    return modules.Dense(
        width,
        new_width,
        bias=random.random() < 0.7,
        activation_function=getattr(torch.nn, random.choice(ACTIVATIONS))(),
        use_residual=random.random() < 0.4,
        **names,
    )


def random_modules(random):
    """Those after the model, and the width of what they give."""
    chosen, width = [], WIDTH
    if random.random() < 0.15:
        chosen.append(random_dense(random, width, 12, module_input_name="token_embeddings"))
        width = 12
    modes = random.sample(POOLINGS, random.choice([1, 1, 1, 2, 3]))
    chosen.append(modules.Pooling(width, modes, include_prompt=random.random() < 0.6))
    width *= len(modes)
    for kind in random.choices(
        ["Dense", "Normalize", "LayerNorm", "Dropout"], k=random.randint(0, 3)
    ):
        if kind == "Dense":
            chosen.append(random_dense(random, width, width := random.choice([width, 10])))
        elif kind == "LayerNorm":
            chosen.append(modules.LayerNorm(width))
            for weight in chosen[-1].parameters():
                torch.nn.init.normal_(weight)
        else:
            chosen.append(getattr(modules, kind)())
    return chosen, width


def long_text(random):
    """Of several chunks, but within the limit on characters."""
    return (random_text(random, 9) * 2000)[:60_000]


def random_prompts(random):
    prompts = {"query": random.choice(["query: ", "The query", "", " a"]), "other": "passage "}
    return {"prompts": prompts, "default_prompt_name": random.choice([None, "query", "other"])}


def save_base(random, folder, family, kind, exports):
    tokenizer = saved.random_tokenizer(random, family)
    if family == "llama" and random.random() < 0.5:
        tokenizer.chat_template = random.choice(saved.TEMPLATES)
    return saved.save_model(folder, family, kind, tokenizer, exports)


def edit_files(random, folder, family):
    """Gives the name of a setting that must be refused, if it adds one."""
    config = folder / "sentence_bert_config.json"
    if random.random() < 0.5:
        saved.edit_tokenizer_config(random, folder)
    if not config.exists():
        return None
    if random.random() < 0.4:
        most = 2 * saved.POSITIONS if family == "llama" else saved.POSITIONS - 2
        edit(config, max_seq_length=random.randint(10, most), do_lower_case=random.random() < 0.5)
    if random.random() < 0.3:
        name, value = random.choice(
            [
                ("tokenizer_args", {"model_max_length": 17}),
                ("processor_kwargs", {"truncation_side": "left"}),
                ("processing_kwargs", {"text": {"max_length": 14}}),
                ("processing_kwargs", {"chat_template": {"add_generation_prompt": True}}),
                ("query_length", 9),
                ("modality_config", None),
            ]
        )
        edit(config, **{name: value})
    only_pools = [path.name for path in folder.glob("*_*/")] == ["1_Pooling"]
    if only_pools and random.random() < 0.5:  # Nothing that follows depends on the width.
        flags = {flag: random.random() < 0.3 for flag in sorted(OLD_POOLING_FLAGS)}
        edit(folder / "1_Pooling/config.json", pooling_mode=None, **flags)
    if random.random() < 0.05:
        name, value, refused = random.choice(UNSUPPORTED)
        edit(config, **{name: value})
        return refused
    return None


def edit_and_load(random, folder, family, file, kind):
    """None if the model is refused, which it may be only for a setting that is not supported."""
    shutil.copy(file, folder / "model.onnx")
    if refused := edit_files(random, folder, family):
        with pytest.raises(tl.CompileError, match=refused):
            kind(folder)
        return None
    assert kind_of(folder, None) is kind
    return kind(folder)


def compare(ours, theirs, tokens_of, inputs, max_length):
    """`theirs` cuts a text that is too long, which `ours` does only if it is told to."""
    for each in inputs:
        length, unpooled = tokens_of(each, truncation=False)
        if min(length, max_length) <= unpooled:
            with pytest.raises(tl.InputError, match="no tokens"):
                ours(each, truncate=True)
            continue
        np.testing.assert_allclose(
            ours(each, truncate=True), theirs(each), rtol=1e-3, atol=2e-4, err_msg=repr(each)
        )
        if length > max_length:
            with pytest.raises(tl.InputError, match=f"limit of {max_length} tokens"):
                ours(each)
        else:
            np.testing.assert_array_equal(ours(each), ours(each, truncate=True))


def counter(model):
    def tokens_of(each, **options):
        prompt = model.prompts.get(model.default_prompt_name)
        features = model.preprocess([each], prompt, processing_kwargs={"text": options})
        skips = any(not getattr(module, "include_prompt", True) for module in model)
        return features["input_ids"].shape[1], features.get("prompt_length", 0) if skips else 0

    return tokens_of


def limit_of(model):
    return model[0].processing_kwargs.get("text", {}).get("max_length", model.max_seq_length)


@pytest.mark.parametrize("seed", seeds(500))
def test_an_embedder(seed, tmp_path, exports):
    random, base, folder = Random(seed), tmp_path / "base", tmp_path / "model"
    family = random.choice(["bert", "roberta", "llama"])
    file = save_base(random, base, family, "embedder", exports)
    torch.manual_seed(seed)
    library.SentenceTransformer(
        modules=[modules.Transformer(str(base)), *random_modules(random)[0]],
        truncate_dim=random.choice([None, None, 5, 999]),
        **random_prompts(random),
    ).save(str(folder), create_model_card=False)
    if (embedder := edit_and_load(random, folder, family, file, Embedder)) is None:
        return
    model = library.SentenceTransformer(str(folder))

    def ours(text, **options):
        (vector,) = anyio.run(lambda: embedder.embed([text], **options))
        assert len(vector) == embedder.dimensions
        return vector

    texts = [random_text(random, 30) for _ in range(8)] + [long_text(random)]
    compare(ours, model.encode, counter(model), texts, limit_of(model))


@pytest.mark.parametrize("seed", seeds(300))
def test_a_reranker(seed, tmp_path, exports):
    random, base, folder = Random(seed), tmp_path / "base", tmp_path / "model"
    family, form = random.choice(["bert", "roberta"]), random.choice(["head", "modules", "older"])
    if seed % 3 == 0 and (form == "modules" or seed >= saved.QUICK_SEEDS):
        family = "llama"
    torch.manual_seed(seed)
    name = random.choice([None, "Identity", "Sigmoid", "Tanh"])
    options = random_prompts(random) | {"activation_fn": name and getattr(torch.nn, name)()}
    if form == "older":
        file = save_base(random, folder, family, "reranker", exports)
        path = name and f"torch.nn.{name}"
        nested = {"sentence_transformers": path and {"activation_fn": path}}
        flat = {"sbert_ce_default_activation_function": path}
        edit(folder / "config.json", **random.choice([nested, flat]))
    elif form == "head":
        file = save_base(random, base, family, "reranker", exports)
        library.CrossEncoder(str(base), **options).save(str(folder), create_model_card=False)
    else:
        file = save_base(random, base, family, "embedder", exports)
        later, width = random_modules(random)
        head = random_dense(random, width, 1, module_output_name="scores")
        made = library.CrossEncoder(
            modules=[modules.Transformer(str(base)), *later, head], **options
        )
        made.save(str(folder), create_model_card=False)
    if (reranker := edit_and_load(random, folder, family, file, Reranker)) is None:
        return
    model = library.CrossEncoder(str(folder))

    def ours(pair, **options):
        return anyio.run(lambda: reranker.score(pair[0], [pair[1]], **options))

    pairs = [(random_text(random, 20), random_text(random, 30)) for _ in range(8)]
    pairs.append(("the bread", long_text(random)))
    compare(ours, lambda pair: model.predict([pair]), counter(model), pairs, limit_of(model))

"""Where a model's files come from: the hub, its cache, the original of a copy, and an export."""

import json
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import anyio
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import timelane as tl
from helpers.text_models import START, TABLE, modules, tiny_embedder, tiny_generator, write
from helpers.waiting import run_script
from timelane.text import Embedder, Generator
from timelane.text.kinds import kind_of

COMMIT = "1" * 40
FIRST_TOKEN = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "cls"}}
BARE = {"modules.json": None, "1_Pooling/config.json": None}


class Hub:
    """Its repositories are folders. What it serves goes into the real client's cache."""

    def __init__(self, folder):
        self.folder, self.cache, self.is_up = folder / "hub", folder / "cache", True
        self._cached_download = huggingface_hub.hf_hub_download

    def snapshot(self, name):
        return self.cache / f"models--{name.replace('/', '--')}" / "snapshots" / COMMIT

    def model_info(self, name, revision, timeout):
        assert timeout > 0
        if not (self.is_up and (folder := self.folder / name).is_dir()):
            raise ConnectionError("no answer")
        files = (path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))
        return SimpleNamespace(sha=COMMIT, siblings=[SimpleNamespace(rfilename=f) for f in files])

    def hf_hub_download(self, name, file, revision):
        if not self.is_up:
            assert revision == COMMIT, "this would wait for the hub again"
            return self._cached_download(name, file, revision=revision, local_files_only=True)
        write(self.snapshot(name).parents[1], {"refs/main": COMMIT})
        (path := self.snapshot(name) / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.folder / name / file, path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    for name in ("model_info", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def vector_of(source):
    return anyio.run(kind_of(source, None)(source).embed, ["Hi"])[0]


def copy_of(base, more=""):
    return BARE | {"README.md": f"---\nbase_model:\n- {base}\n{more}\n---\n"}


def test_a_copy_pools_as_its_original_does_with_or_without_the_hub(hub):
    tiny_embedder(hub.folder / "them/copy", copy_of("us/original"))
    with pytest.raises(tl.CompileError, match=r"original cannot be used.*us/original"):
        Embedder("them/copy", pooling="cls")
    write(hub.folder / "us/original", FIRST_TOKEN)
    Embedder("them/copy")
    hub.is_up = False
    np.testing.assert_array_equal(vector_of("them/copy"), TABLE[START])


@pytest.mark.parametrize(
    "files",
    [
        copy_of("us/original", "base_model_relation: finetune"),
        copy_of("us/original", "tags: [generated_from_trainer]"),
        copy_of("us/original") | {"model.safetensors": ""},
    ],
)
def test_a_tuned_model_takes_nothing_from_its_base(hub, files):
    tiny_embedder(hub.folder / "them/tuned", files)
    write(hub.folder / "us/original", FIRST_TOKEN)
    with pytest.raises(tl.CompileError, match="does not say how it pools"):
        Embedder("them/tuned")


def test_weights_are_taken_only_for_what_is_surely_a_copy(hub):
    dense = {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {"bias": False}}
    original = write(hub.folder / "us/original", FIRST_TOKEN | dense)
    save_file({"linear.weight": TABLE[:3]}, original / "2_Dense/model.safetensors")
    for name in ("them/original-ONNX", "them/original-legal"):
        tiny_embedder(hub.folder / name, copy_of("us/original"))
    assert Embedder("them/original-ONNX").dimensions == 3
    with pytest.raises(tl.CompileError, match="does not say how it pools"):
        Embedder("them/original-legal")


def test_a_partial_cache_is_not_taken_for_the_repository(hub):
    folder = tiny_embedder(hub.folder / "us/model", {"sentence_bert_config.json": {}})
    shutil.copy(folder / "model.onnx", folder / "model_q4.onnx")
    Embedder("us/model", "model_q4.onnx")
    hub.is_up = False
    with pytest.raises(tl.CompileError, match=r"cache does not have model\.onnx.*no answer"):
        Embedder("us/model")
    Embedder("us/model", "model_q4.onnx")

    (hub.snapshot("us/model") / "sentence_bert_config.json").unlink()
    with pytest.raises(tl.CompileError, match=r"does not have sentence_bert_config\.json"):
        Embedder("us/model", "model_q4.onnx")
    shutil.rmtree(hub.snapshot("us/model").parents[1] / ".timelane")
    with pytest.raises(tl.CompileError, match="nor a record that there is no such file"):
        Embedder("us/model", "model_q4.onnx")
    Embedder(hub.snapshot("us/model"))


def test_the_hub_is_asked_in_a_process_that_has_not_used_its_client():
    assert "asked for us/model" in run_script("""
        import huggingface_hub, timelane as tl

        def model_info(name, revision, timeout):
            raise ConnectionError(f"asked for {name}")

        huggingface_hub.model_info = model_info
        try:
            tl.parameters("hf:us/model")
        except tl.Error as error:
            print(error)
    """)


def advised_commands(load, source):
    with pytest.raises(tl.CompileError, match="has no ONNX file") as caught:
        load(source)
    return [shlex.split(each) for each in str(caught.value).splitlines()[-1].split(" && ")]


@pytest.mark.posix
def test_an_export_is_made_in_an_environment_of_its_own_from_the_same_commit(hub):
    tiny_embedder(hub.folder / "us/model", {"model.onnx": None})
    (_, *make), *others, export = advised_commands(Embedder, "us/model@v2")
    assert make == ["-m", "venv", "optimum-venv"]
    assert others == [
        ["optimum-venv/bin/pip", "install", "optimum-onnx[onnxruntime]"],
        [
            "optimum-venv/bin/hf",
            "download",
            "us/model",
            "--revision",
            COMMIT,
            "--local-dir",
            "model",
        ],
    ]
    assert export[0] == "optimum-venv/bin/optimum-cli"
    assert export[-5:] == ["--task", "feature-extraction", "--model", "model", "model/onnx"]


@pytest.mark.posix
def test_an_export_must_have_the_angles_that_transformers_5_saved(tmp_path):
    config = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
    folder = tiny_generator(tmp_path / "it's here", {"model.onnx": None, "config.json": config})
    subprocess.run(advised_commands(Generator, folder)[-2], check=True)
    older = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert json.loads((folder / "config.json").read_text()) == config | older

    exported = config | older | {"transformers_version": "4.57.6"}
    Generator(tiny_generator(tmp_path / "right", {"config.json": exported}))
    for name, default in (("rope_theta", 10000.0), ("rope_scaling", None)):
        with pytest.raises(tl.CompileError, match=f"exported with another {name}"):
            Generator(tiny_generator(tmp_path / name, {"config.json": exported | {name: default}}))

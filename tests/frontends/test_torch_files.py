"""A .pt2 file runs none of its author's code unless it is trusted. These skip without torch."""

import io
import json
import logging
import pickle
import zipfile

import pytest

import timelane as tl
from timelane.cli.main import main
from timelane.support import hub

torch = pytest.importorskip("torch")
from helpers.torch_models import assert_like_torch, module_of  # noqa: E402

NET = module_of(
    lambda self, x: self.f(x) * self.scale, f=torch.nn.Linear(4, 2), scale=torch.ones(2)
)
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"


@pytest.fixture(scope="module")
def entries():
    sizes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(NET, (torch.ones(3, 4),), dynamic_shapes=sizes)
    torch.export.save(exported, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def write(entries, tmp_path):
    def write(changes):
        with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
            for name, data in (entries | changes).items():
                if data is not None:
                    archive.writestr(f"net/{name}", data)
        return tmp_path / "net.pt2"

    return write


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


def leaving(marker, result):
    """A pickle of `result`, which makes an empty file as it is read."""

    class Marking:
        def __reduce__(self):
            return open, (str(marker), "w")

    class Second:
        def __reduce__(self):
            return tuple.__getitem__, ((Marking(), result), 1)

    torch.save(Second(), buffer := io.BytesIO())
    return buffer.getvalue()


def with_pickled(entries, listing, name, marker):
    config = json.loads(entries[listing])
    config["config"][name]["use_pickle"] = True
    path = f"{listing.rpartition('/')[0]}/{config['config'][name]['path_name']}"
    tensor = NET.f.bias if name == "f.bias" else NET.scale
    return {listing: json.dumps(config), path: leaving(marker, tensor)}


def test_an_ordinary_file_loads_with_no_pickle_opened(write, marker, cpu, monkeypatch):
    path = write({"data/sample_inputs/model.pt": leaving(marker, ((torch.ones(3, 4),), {}))})
    monkeypatch.setattr(hub, "download", lambda name: path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", None)
        for source in (path, "hf:owner/name/net.pt2"):
            assert_like_torch(tl.compile(source, device=cpu), NET, torch.randn(1, 4))
    assert not marker.exists()
    monkeypatch.setattr(logging.Logger, "warning", lambda *args, **kwargs: None)
    torch.export.load(path)
    assert marker.exists(), "PyTorch itself does open it"


@pytest.mark.parametrize(("listing", "name"), [(WEIGHTS, "f.bias"), (CONSTANTS, "scale")])
def test_a_pickled_tensor_needs_trust(listing, name, entries, write, marker, cpu):
    path = write(with_pickled(entries, listing, name, marker))
    with pytest.raises(tl.CompileError, match=f"holds '{name}' as a pickle.*trusted=True"):
        tl.compile(path, device=cpu)
    assert not marker.exists()
    assert_like_torch(tl.compile(path, device=cpu, trusted=True), NET, torch.randn(2, 4))
    assert marker.exists()


@pytest.mark.anyio
async def test_load_and_the_hub_need_trust_too(entries, write, marker, monkeypatch):
    path = write(with_pickled(entries, WEIGHTS, "f.bias", marker))
    monkeypatch.setattr(hub, "download", lambda name: path)
    with pytest.raises(tl.CompileError, match="trusted=True"):
        await tl.load("hf:owner/name/net.pt2")
    with pytest.raises(tl.InputError, match="trusted= is True or False"):
        await tl.load(path, trusted="no")
    assert not marker.exists()
    await tl.load("hf:owner/name/net.pt2", trusted=True)


def test_the_command_line_needs_trust(entries, write, marker, capsys, tmp_path):
    path = str(write(with_pickled(entries, WEIGHTS, "f.bias", marker)))
    commands = ["run"], ["inspect"], ["bench", "--seconds=0"], ["compile", f"-o{tmp_path}/a.tlm"]
    for command in commands:
        assert main([*command, path]) == 1
        assert "--trusted" in capsys.readouterr().err
    assert not marker.exists()
    for command in commands:
        assert main([*command, path, "--trusted"]) == 0


def test_older_formats_and_objects_need_trust(entries, write, marker, tmp_path):
    with pytest.raises(tl.CompileError, match="its weights as pickles"):
        tl.compile(write({WEIGHTS: None, "data/weights/model.pt": leaving(marker, {})}))
    config = {"scale": {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": False}}
    changes = {CONSTANTS: json.dumps({"config": config})}
    with pytest.raises(tl.CompileError, match="'scale' as a pickle"):
        tl.compile(write(changes | {"data/constants/opaque_obj_0": pickle.dumps(None)}))
    assert not marker.exists()


def test_entries_that_pytorch_would_prefer_are_never_shown_to_it(write, marker, cpu):
    path = write({"data/weights/model.pt": leaving(marker, {}), "models/other.json": "{}"})
    assert_like_torch(tl.compile(path, device=cpu), NET, torch.randn(2, 4))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Symbol(", "CODE and Symbol("),
        ("Symbol(", "Max('1', 0) + Symbol("),
        ('"name": "x"', '"name": "x=CODE"'),
        ("torch.ops.aten.mul.Tensor", "torch.ops.aten.from_file.default"),
        ("torch.ops.aten.mul.Tensor", "torch.load"),
        ('"context": "[]"', '"context": {"default_factory_module": "this"}'),
        ('"context": "[]"', '"context": "[\\"\': CODE, \'\\"]"'),
        ('"guards_code": []', '"guards_code": ["CODE"]'),
    ],
)
def test_text_in_the_graph_is_never_run(old, new, entries, write, marker):
    graph = entries["models/model.json"].decode()
    if "context" in old:  # That is JSON within the JSON.
        old, new = (json.dumps(text)[1:-1] for text in (old, new))
    assert old in graph
    code = f"open({marker.as_posix()!r}, 'w')"
    with pytest.raises(tl.CompileError, match=r"trusted=True|cannot check"):
        tl.compile(write({"models/model.json": graph.replace(old, new.replace("CODE", code))}))
    assert not marker.exists()


@pytest.mark.parametrize(
    "changes",
    [{"models/model.json": text} for text in ("", "[]", "{}", None)] + [{WEIGHTS: "{}"}],
    ids=str,
)
def test_a_damaged_file_is_an_error(changes, write, tmp_path):
    with pytest.raises(tl.CompileError, match=r"cannot read .*net.pt2.*torch.export.save"):
        tl.compile(write(changes))
    (tmp_path / "bad.pt2").write_bytes(b"PK not an archive")
    with pytest.raises(tl.CompileError, match=r"cannot read .*bad.pt2.*torch.export.save"):
        tl.compile(tmp_path / "bad.pt2")

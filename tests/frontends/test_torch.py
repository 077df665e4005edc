"""PyTorch models. `make test-models` runs these in the environment that has torch."""

import numpy as np
import pytest

import timelane as tl

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error:no native kernels")]


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def module_of(torch, forward, **parts):
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(net, name, part)
    return net.eval()


def assert_like_torch(module, net, *arguments):
    np.testing.assert_allclose(module(*arguments), net(*arguments).detach(), atol=2e-5)


def test_a_module_with_sizes_that_vary(torch, cpu):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2)).eval()
    module = tl.compile(net, tl.Spec(("batch", 3, None, "width")), device=cpu)
    assert module.inputs == {"input": tl.Spec(("batch", 3, "input.2", "width"))}
    assert list(module.outputs) == ["output"]
    for shape in ((1, 3, 9, 9), (4, 3, 20, 31)):
        assert_like_torch(module, net, torch.randn(shape))


def test_a_transformer_that_takes_only_short_inputs(torch, cpu):
    def forward(self, ids, padding):
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        return {"logits": self.layer(x, src_key_padding_mask=padding), "sum": x.sum()}

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    tables = {"words": torch.nn.Embedding(9, 8), "places": torch.nn.Embedding(16, 8)}
    net = module_of(torch, forward, layer=layer, **tables)
    specs = tl.Spec(("b", "n"), "int64"), tl.Spec(("b", "n"), "bool")
    module = tl.compile(net, *specs, device=cpu, outputs=["logits"])
    ids, padding = torch.randint(9, (3, 5)), torch.arange(5) > torch.tensor([[4], [2], [3]])
    got = module({"ids": ids, "padding": padding})
    np.testing.assert_allclose(got, net(ids, padding)["logits"].detach(), atol=2e-5)


def test_sizes_that_would_take_another_path_are_refused(torch, cpu):
    net = module_of(torch, lambda self, x: x * 2 if x.shape[0] > 10 else -x)
    module = tl.compile(net, tl.Spec("n"), device=cpu)
    assert_like_torch(module, net, torch.randn(11))
    with pytest.raises(tl.InputError, match="axis 0 of 'x' for at least 11, not 3"):
        module(torch.randn(3))


def test_examples_an_exported_program_and_its_file(torch, cpu, tmp_path):
    net, x = torch.nn.Linear(4, 2).eval(), torch.randn(5, 4)
    exported = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(exported, tmp_path / "net.pt2")
    for source in (exported, tmp_path / "net.pt2"):
        assert_like_torch(tl.compile(source, device=cpu), net, x[:1])
    for example in (x, x.numpy()):
        assert_like_torch(tl.compile(net, example, device=cpu), net, x)


def test_an_embedding_bag_is_a_loop_over_a_sequence(torch, cpu):
    net, arguments = torch.nn.EmbeddingBag(10, 4).eval(), (torch.arange(6), torch.tensor([0, 2]))
    assert_like_torch(tl.compile(net, *arguments, device=cpu), net, *arguments)


def test_errors_name_the_cause_and_the_way_out(torch, tmp_path):
    with pytest.raises(tl.CompileError, match=r"cannot capture Linear.*Check the specs"):
        tl.compile(torch.nn.Linear(4, 2), tl.Spec((3, 5)))
    with pytest.raises(tl.CompileError, match="needs a Spec for each argument"):
        tl.compile(torch.nn.Linear(4, 2))
    (tmp_path / "bad.pt2").write_bytes(b"PK not an archive")
    with pytest.raises(tl.CompileError, match=r"cannot read .*bad.pt2.*torch.export.save"):
        tl.compile(tmp_path / "bad.pt2")

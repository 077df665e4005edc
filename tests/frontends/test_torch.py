"""PyTorch modules and exported programs. These skip without torch."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest

import timelane as tl

torch = pytest.importorskip("torch")
from helpers.torch_models import assert_like_torch, module_of  # noqa: E402

nn, Dim = torch.nn, torch.export.Dim
pytestmark = pytest.mark.filterwarnings("error:no native kernels")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled(make_device):
    device = make_device("reference")
    return lambda *arguments, **options: tl.compile(*arguments, device=device, **options)


def test_a_module_with_sizes_that_vary(cpu):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2)).eval()
    module = tl.compile(net, tl.Spec(("batch", 3, None, "width")), device=cpu)
    assert module.inputs == {"input": tl.Spec(("batch", 3, "input.2", "width"))}
    assert list(module.outputs) == ["output"]
    assert " if " not in module.ir("input"), "PyTorch's choice of a kernel is not another path"
    for shape in ((1, 3, 9, 9), (4, 3, 20, 31), (17, 3, 5, 5)):
        assert_like_torch(module, net, torch.randn(shape))


def test_a_transformer_that_takes_only_short_inputs(compiled):
    def forward(self, ids, padding):
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        return {"logits": self.layer(x, src_key_padding_mask=padding), "sum": x.sum()}

    layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    net = module_of(forward, layer=layer, words=nn.Embedding(9, 8), places=nn.Embedding(16, 8))
    specs = tl.Spec(("b", "n"), "int64"), tl.Spec(("b", "n"), "bool")
    module = compiled(net, *specs, outputs=["logits"])
    for batch, length in ((3, 5), (1, 16), (2, 1)):
        ids, padding = torch.randint(9, (batch, length)), torch.rand(batch, length) > 0.7
        got = module({"ids": ids, "padding": padding})
        np.testing.assert_allclose(got, net(ids, padding)["logits"].detach(), atol=2e-5)
    with pytest.raises(tl.InputError, match="an index is negative"):
        module(-ids - 1, padding)


def test_recurrent_layers_take_any_length(compiled):
    def forward(self, x):
        first, state = self.lstm(x)
        return self.gru(first), self.rnn(first.flip(0)), state

    net = module_of(
        forward,
        lstm=nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, dropout=0.5),
        gru=nn.GRU(6, 5),
        rnn=nn.RNN(6, 2, nonlinearity="relu", bias=False),
    )
    module = compiled(net, tl.Spec(("batch", "steps", 4)))
    for shape in ((1, 1, 4), (3, 11, 4)):
        assert_like_torch(module, net, torch.randn(shape))


def test_an_embedding_bag_is_a_loop_over_a_sequence(cpu):
    net, arguments = nn.EmbeddingBag(10, 4).eval(), (torch.arange(6), torch.tensor([0, 2]))
    assert_like_torch(tl.compile(net, *arguments, device=cpu), net, *arguments)


# Guards.


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x - x.mean() if x.shape[0] > 1 else x + 5,
        lambda self, x: x + 1 if x.shape[0] % 2 == 0 else x - 1,
        lambda self, x: x[:100] * 2 if x.shape[0] > 100 else -x,
        lambda self, x: x.new_ones(3) if x.shape[0] == 0 else x.cumsum(0),
    ],
    ids=["several", "even", "long", "empty"],
)
def test_each_size_takes_its_own_path(forward, cpu, tmp_path):
    net = module_of(forward)
    module = tl.compile(net, tl.Spec("n"), device=cpu)
    module.save(tmp_path / "net.tlm")
    for each in (module, tl.compile(tmp_path / "net.tlm"), pickle.loads(pickle.dumps(module))):
        for size in (1, 2, 3, 64, 100, 101, 300):
            assert_like_torch(each, net, torch.randn(size))
    if not net(torch.ones(0)).isnan().any():
        assert_like_torch(module, net, torch.ones(0))


def test_paths_share_their_weights_and_the_names_of_sizes(compiled, tmp_path):
    net = module_of(lambda self, x: self.f(x if x.shape[0] != 1 else -x), f=nn.Linear(256, 256))
    module = compiled(net, tl.Spec(("batch", 256)))
    assert module.outputs == {"output": tl.Spec(("batch", 256))}
    module.save(tmp_path / "net.tlm")
    assert (tmp_path / "net.tlm").stat().st_size < 1.2 * 256 * 256 * 4
    assert_like_torch(module, net, torch.randn(1, 256))


def test_a_size_that_no_path_covers_is_refused(compiled, tmp_path):
    net = module_of(lambda self, x: (x * 2 if x.shape[0] < 5000 else -x).squeeze())
    module = compiled(net, tl.Spec(("n", 1)))
    module.save(tmp_path / "net.tlm")
    for each in (module, compiled(tmp_path / "net.tlm"), pickle.loads(pickle.dumps(module))):
        assert_like_torch(each, net, torch.randn(4999, 1))
        with pytest.raises(tl.InputError, match="only where n < 5000, but n is 5000"):
            each(torch.randn(5000, 1))
        with pytest.raises(tl.InputError, match="only where n != 1, but n is 1"):
            each(torch.randn(1, 1))


def test_an_empty_input_that_the_module_rejects_is_refused(compiled):
    def forward(self, x):
        assert x.shape[0] > 0
        return x.sum()

    with pytest.raises(tl.InputError, match="only where n != 0"):
        compiled(module_of(forward), tl.Spec("n"))(torch.ones(0))


def test_assertions_about_data_are_checked_and_branches_on_it_are_kept(compiled):
    def forward(self, ids):
        torch._check(ids.sum().item() < 9)
        hot = nn.functional.one_hot(ids, 4)
        return torch.cond(ids[0] > 1, lambda x: x // 2, lambda x: -x, (hot * 5,))

    net = module_of(forward)
    module = compiled(net, torch.tensor([0, 1, 2]))
    for ids in ([0, 3, 1], [2, 0, 0]):
        assert_like_torch(module, net, torch.tensor(ids))
    for ids in ([0, 4, 1], [3, 3, 3]):
        with pytest.raises(tl.InputError, match="an assertion of the model fails"):
            module(ids)


def test_an_exported_program_and_its_file_keep_their_guards(compiled, tmp_path):
    def forward(self, x, times, *, rest):
        return x * times + rest["y"][::2].sum() if x.shape[0] % 3 == 0 else x

    net, x = module_of(forward), torch.randn(6)
    sizes = {"x": {0: Dim.AUTO}, "times": None, "rest": {"y": {0: Dim("y", min=6, max=18)}}}
    exported = torch.export.export(net, (x, 2), {"rest": {"y": x.repeat(2)}}, dynamic_shapes=sizes)
    torch.export.save(exported, tmp_path / "net.pt2")
    for module in map(compiled, (exported, tmp_path / "net.pt2")):
        x, y = torch.randn(9), torch.randn(8)
        np.testing.assert_allclose(module(x, y), net(x, 2, rest={"y": y}), atol=1e-5)
        for lengths in ((8, 8), (9, 4), (9, 20)):
            with pytest.raises(tl.InputError, match="holds only where"):
                module(*map(torch.ones, lengths))


def test_sizes_that_an_exported_program_derives_from_others(compiled):
    net, half = module_of(lambda self, x, y: x[::2] + y[1:]), Dim("half")
    examples, sizes = (torch.ones(8), torch.ones(5)), [{0: 2 * half}, {0: half + 1}]
    module = compiled(torch.export.export(net, examples, dynamic_shapes=sizes))
    assert_like_torch(module, net, torch.randn(12), torch.randn(7))
    for lengths in ((11, 7), (12, 2)):
        with pytest.raises(tl.InputError, match="holds only where"):
            module(*map(torch.ones, lengths))


def test_an_exported_program_takes_one_row_unless_it_says_otherwise(compiled):
    net, x = nn.Linear(4, 2).eval(), torch.randn(5, 4)
    free, bounded = (
        compiled(torch.export.export(net, (x,), dynamic_shapes=[{0: size}]))
        for size in (Dim.AUTO, Dim("batch", min=2))
    )
    assert_like_torch(free, net, x[:1])
    with pytest.raises(tl.InputError, match=">= 2"):
        bounded(x[:1])


# State.


def running_total():
    def forward(self, x):
        self.total += x.sum(0)
        self.steps = self.steps + 1
        self.recent[self.steps % 2] = x[-1]
        return self.total / self.steps + self.recent.sum(0) + self.offset

    buffers = {"total": torch.ones(2), "steps": torch.tensor([0]), "recent": torch.zeros(2, 2)}
    return module_of(forward, buffers | {"offset": torch.ones(2)})


@pytest.mark.parametrize("kind", ["module", "exported", "file"])
def test_buffers_that_change_are_state(kind, cpu, tmp_path):
    net, arguments = running_total(), (tl.Spec(("n", 2)),)
    source = net
    if kind != "module":
        source = torch.export.export(net, (torch.ones(3, 2),), dynamic_shapes=[{0: Dim("n")}])
        torch.export.save(source, tmp_path / "net.pt2")
        source, arguments = source if kind == "exported" else tmp_path / "net.pt2", ()
    module, twin = tl.compile(source, *arguments, device=cpu), copy.deepcopy(net)
    assert net.steps == 0 and net.total.tolist() == [1, 1]
    for rows in (2, 1, 3):
        assert_like_torch(module, twin, torch.randn(rows, 2))
    assert_like_torch(pickle.loads(pickle.dumps(module)), twin, torch.randn(2, 2))
    assert_like_torch(module.instance(), net, torch.randn(2, 2))


def test_state_that_only_a_later_call_or_another_path_reads(compiled):
    def forward(self, x):
        result = x + self.previous + self.lone
        self.previous = x[0]
        self.unread.fill_(3)
        if x.shape[0] == 1:
            self.lone += x[0]
        return result

    net = module_of(forward, {name: torch.randn(2) for name in ("previous", "lone", "unread")})
    module = compiled(net, tl.Spec(("n", 2)))
    for rows in (2, 1, 3, 1, 2):
        assert_like_torch(module, net, torch.randn(rows, 2))


def test_a_write_to_an_input_must_be_returned(compiled):
    with pytest.raises(tl.CompileError, match="writes to its input 'cache'"):
        compiled(module_of(lambda self, cache, x: cache.add_(x).sum()), *[torch.ones(2)] * 2)
    x = torch.tensor([-1.0, 1])
    assert compiled(nn.ReLU(inplace=True), x)(x).tolist() == [0, 1]
    assert x.tolist() == [-1, 1]


# The comparison.


def counting(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


def remembering(self, x):
    self.last, before = x, self.last
    return x + before


@pytest.mark.parametrize(
    "forward",
    [counting, remembering, lambda self, x: x + random.random()],
    ids=["a counter", "a tensor attribute", "a random number"],
)
def test_what_an_export_would_freeze_is_refused(forward, compiled):
    with pytest.raises(tl.CompileError, match=r"does not give the model's own results.*buffers"):
        compiled(module_of(forward, calls=0, last=torch.zeros(3)), tl.Spec(3))


def test_a_mistranslation_is_refused(compiled, monkeypatch):
    from timelane.frontends.torch import translations

    monkeypatch.delitem(translations.OPERATORS, "avg_pool2d.default")
    with pytest.raises(tl.CompileError, match=r"with n = 2: 'output' has \S+ where PyTorch has"):
        compiled(nn.AvgPool2d(2, divisor_override=3), tl.Spec(("n", 1, 4, 4)))


def test_rounding_ties_and_chance_raise_no_false_alarm(compiled):
    def forward(self, x):
        y = self.layer(x)
        return (y - y.mean()).sum(), (y * 1000).round(), y.relu().topk(60).indices, y.half().float()

    compiled(module_of(forward, layer=nn.Linear(64, 64)), tl.Spec(("n", 64)))
    noisy = compiled(module_of(lambda self, x: x + torch.randn_like(x)), tl.Spec(2000))
    assert 0.9 < np.std(noisy(np.zeros(2000, "f")) - noisy(np.zeros(2000, "f"))) / 2**0.5 < 1.1


def test_compiling_leaves_the_module_and_the_random_state_alone(compiled):
    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        return x * self.scale + torch.rand(())

    scale = torch.ones(1, requires_grad=True) * 2
    net = module_of(forward, calls=0, seen=[], lock=threading.Lock(), scale=scale).train()
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    compiled(net, tl.Spec("n"))
    assert (net.calls, net.seen, net.training) == (0, [], True)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1] and (np.random.get_state()[1] == before[2]).all()


# Training mode.


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.RReLU()], ids=repr)
def test_training_mode_is_refused_where_it_matters(layer, compiled):
    with pytest.raises(tl.CompileError, match=r"training mode.*\.eval\(\)"):
        compiled(nn.Sequential(layer), tl.Spec(("n", 4)))
    with pytest.raises(tl.CompileError, match=r"training mode.*\.eval\(\)"):
        compiled(torch.export.export(layer, (torch.ones(3, 4),)))


def test_training_mode_in_the_models_own_code_and_where_it_does_not_matter(compiled):
    with pytest.raises(tl.CompileError, match="training mode"):
        compiled(module_of(lambda self, x: x * (1 + self.training)).train(), tl.Spec(2))
    net = nn.Sequential(
        nn.Linear(4, 4), nn.Dropout(0), nn.BatchNorm1d(4, track_running_stats=False)
    )
    assert_like_torch(compiled(net, np.ones((3, 4), "f")), net, torch.randn(3, 4))


def test_errors_name_the_cause_and_the_way_out(tmp_path):
    with pytest.raises(tl.CompileError, match=r"cannot capture Linear.*Check the specs"):
        tl.compile(nn.Linear(4, 2), tl.Spec((3, 5)))
    with pytest.raises(tl.CompileError, match="needs a Spec for each argument"):
        tl.compile(nn.Linear(4, 2))
    with pytest.raises(tl.InputError, match="or an example tensor"):
        tl.compile(nn.Linear(4, 2), "x")
    with pytest.raises(tl.CompileError, match="view_as_real"):
        tl.compile(module_of(lambda self, x: torch.fft.rfft(x)), tl.Spec(4))

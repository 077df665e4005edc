"""`tl.uniform`, `tl.normal`, and ONNX's random operators."""

import numpy as np
import pytest
import scipy.stats

import timelane as tl
from helpers.onnx_models import parse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def noise(x):
    return tl.uniform(x.shape), tl.normal(x.shape), tl.normal(x.shape, "float64")


def test_the_numbers_have_their_distribution_and_are_unrelated(device):
    module = tl.compile(noise, tl.Spec(("n", 100)), device=device, seed=0)
    rows = [each.ravel() for _ in range(2) for each in module(np.zeros((200, 100), "f4"))]
    for row, name in zip(rows, ["uniform", "norm", "norm"] * 2, strict=True):
        assert scipy.stats.kstest(row, name).pvalue > 0.001
    assert abs(np.corrcoef([*rows, np.roll(rows[0], 1)]) - np.eye(7)).max() < 0.03


def test_a_seed_repeats_the_calls_on_any_device_and_in_a_saved_module(make_device, tmp_path):
    def draws(source, *specs, kind="cpu", **options):
        module = tl.compile(source, *specs, device=make_device(kind), **options)
        module.save(tmp_path / "last.tlm")
        assert list(module.inputs) == ["x"]
        return [module(x).tolist() for _ in range(3)]

    fn, x = lambda x: x + tl.uniform(2), np.zeros(2, "f4")
    first = draws(fn, x, seed=7)
    assert len(np.unique(first)) == 6
    assert first == draws(tmp_path / "last.tlm") == draws(fn, x, seed=7, kind="reference")
    assert first != draws(tmp_path / "last.tlm", seed=8)
    assert draws(fn, x) != draws(tmp_path / "last.tlm")
    with pytest.raises(tl.InputError, match="seed= is an integer"):
        tl.compile(fn, x, seed=1.5)


@pytest.mark.anyio
async def test_each_step_branch_and_inlined_call_draws_anew(cpu):
    inner = tl.compile(lambda: tl.uniform(()), device=cpu)

    def step(carry, at):
        return carry, tl.cond(at % 2 == 0, lambda: tl.uniform(()), lambda: inner())

    def fn():
        return np.append(tl.scan(step, 0, tl.arange(6))[1], [inner(), tl.uniform(())])

    module = tl.compile(fn, device=cpu, seed=0)
    assert len(np.unique([await module.invoke(), await module.submit()])) == 16


def test_untraced_they_are_numpys():
    assert [(x.shape, x.dtype) for x in noise(np.zeros(3))] == [((3,), "f4")] * 2 + [((3,), "f8")]


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniformLike<low=1., high=4.>(x)", 2.5, 0.866),
        ("RandomUniform<shape=[9000], dtype=10>()", 0.5, 0.289),
        ("RandomNormalLike<mean=3., scale=2.>(x)", 3, 2),
        ("RandomNormal<shape=[90, 100], dtype=11>()", 0, 1),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size=9000>(scores)", 1.5, 0.866),
        ("Dropout(x, half, training)", 0.2, 0.2),
    ],
)
def test_onnx_operators(node, mean, deviation, cpu):
    scores = np.array([[0, -np.inf, np.log(3)]], "f4")
    constants = {"scores": scores, "half": np.float32(0.5), "training": True}
    model = parse(f"g (float[n] x) => (y) {{ y = {node} }}", **constants)
    y = tl.compile(model, device=cpu, seed=0)(np.full(9000, 0.2, "f4")).astype(float)
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.05 * deviation)


def test_an_onnx_loop_draws_anew_and_a_nodes_seed_counts(cpu):
    model = parse(
        """g (int64 n) => (y) { y = Loop(n, on) <body = b (int64 i, bool c) => (bool go, r) {
            go = Identity(c)
            r = RandomNormal<shape=[2], seed=5.>()
        }> }""",
        on=True,
    )
    first, second = (tl.compile(model, device=cpu)(4) for _ in range(2))
    assert len(np.unique(first)) == 8 and (first == second).all()

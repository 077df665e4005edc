"""PyTorch's common operators on seeded inputs, against PyTorch. These skip without torch."""

import numpy as np
import pytest

import timelane as tl

torch = pytest.importorskip("torch")
from helpers.torch_models import assert_like_torch, module_of  # noqa: E402
from helpers.torch_ops import ELEMENT_BY_ELEMENT, FAMILIES, differences  # noqa: E402

QUICK = ("adaptive pools", "scatters", "attention", "arithmetic")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "reference") for family in QUICK),
        *(pytest.param(family, "cpu", marks=pytest.mark.models) for family in FAMILIES),
    ],
)
def test_a_family_gives_the_results_of_pytorch(family, kind, make_device):
    assert differences(FAMILIES[family], family in ELEMENT_BY_ELEMENT, make_device(kind)) == {}


def test_float16_keeps_its_type_and_its_weights_narrow(cpu):
    def forward(self, ids):
        x = self.table(ids)[:, None]
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return torch.nn.functional.adaptive_avg_pool2d(x, 2), x.mean(2), x.mean(dtype=torch.float32)

    net, ids = module_of(forward, table=torch.nn.Embedding(9, 8).half()), torch.arange(6)[None]
    module = tl.compile(net, ids, device=cpu)
    assert_like_torch(module, net, ids, tolerance=3e-3)
    assert "f32[9, 8]" not in module.ir("input")


def test_draws_have_the_distributions_of_pytorch(make_device):
    def forward(self, weights):
        ones = torch.ones(4000, 1, 1, 1)
        dropped = torch.nn.functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.25)
        return weights.multinomial(2), weights.multinomial(2, replacement=True), dropped

    chances = np.float32([0.6, 0.3, 0, 0.1])
    weights = np.tile(chances * 5, (4000, 1))
    module = tl.compile(module_of(forward), weights, device=make_device("reference"), seed=0)
    distinct, repeated, dropped = module(weights)
    assert (distinct[:, 0] != distinct[:, 1]).all() and (distinct != 2).all()
    for draws in (distinct[:, 0], *repeated.T):
        np.testing.assert_allclose(np.bincount(draws) / 4000, chances, atol=0.03)
    np.testing.assert_allclose([dropped.mean(), (dropped == 0).mean()], [1, 0.25], atol=0.04)

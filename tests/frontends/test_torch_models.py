"""Real architectures compile with no false alarm, and take a batch of one and other lengths."""

import pytest

import timelane as tl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from helpers.exports import import_timm  # noqa: E402
from helpers.torch_models import assert_like_torch  # noqa: E402

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
CONFIGS = {
    "bert": {"intermediate_size": 64},
    "distilbert": {"hidden_dim": 64},
    "gpt2": {"use_cache": False},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2, "use_cache": False},
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_language_model(kind, cpu):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **CONFIGS[kind])
    net = transformers.AutoModel.from_config(config).eval()
    module = tl.compile(net, tl.Spec(("batch", "length"), "int64"), device=cpu)
    for shape in ((1, 1), (1, 9), (3, 1), (17, 5), (1, 512)):
        assert_like_torch(module, net, torch.randint(100, shape), tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "side"), [("resnet18", "side"), ("test_convnext", "side"), ("test_vit", 160)]
)
def test_a_vision_model(name, side, cpu):
    torch.manual_seed(0)
    net = import_timm().create_model(name).eval()
    module = tl.compile(net, tl.Spec(("batch", 3, side, side)), device=cpu)
    assert " if " not in module.ir("input")
    for batch, size in ((1, 224), (17, 32)):
        size = size if side == "side" else side
        assert_like_torch(module, net, torch.randn(batch, 3, size, size), tolerance=1e-4)

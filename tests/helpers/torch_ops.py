"""PyTorch's common operators, each as an expression of two float tensors of shape (b, 4, h, w).

`python -m helpers.torch_ops [WORD ...]`, in tests/, lists those that differ from PyTorch. It takes
each alone, where the tests take a family at a time.
"""

import sys

import numpy as np
import torch
from torch.utils import _pytree as pytree

import timelane as tl

SPEC = tl.Spec(("b", 4, "h", "w"))
SIZES = [(1, 4, 5, 7), (3, 4, 10, 9), (2, 4, 13, 30)]
NAMES = {
    "torch": torch,
    "F": torch.nn.functional,
    "whole": lambda x: x.nan_to_num(0, 9, -9).round().long(),
    "odd": lambda x: x.nan_to_num(0, 9, -9).round().long() * 2 + 1,
    "index": lambda x, count: x.nan_to_num(0, 9, -9).mul(7).abs().long() % count,
    "fixed": lambda *shape: torch.arange(float(np.prod(shape))).sin().reshape(shape),
}


def each(template, *choices):
    return [template.replace("$", str(choice)) for choice in choices]


def words(template, text):
    return each(template, *text.split())


FAMILIES = {
    "adaptive pools": [
        *each("F.adaptive_avg_pool2d(x, $)", 1, 2, (7, 3), (None, 4), "(x.shape[2] // 2, 3)"),
        *each("F.adaptive_max_pool2d(x, $, True)", 1, (3, 4)),
        "F.adaptive_avg_pool1d(x[:, 0], 4)",
        "F.adaptive_max_pool1d(x[:, 0], 3, True)",
        "F.adaptive_avg_pool3d(x, (2, 3, 2))",
        "F.adaptive_max_pool3d(x[None], (3, 2, 2), True)",
    ],
    "scatters": [
        *(
            f"x.scatter_reduce(-1, index(y, 3), y, {mode!r}, include_self={own})"
            for mode in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
        ),
        "whole(x).scatter_reduce(1, index(y, 4)[:, :3, 1:], whole(y), 'mean')",
        *each("x.index_reduce(2, index(y[0, 0, :, 0], 3), y, '$', include_self=False)", "mean"),
        "x.scatter_add(2, index(y, 5)[..., :3], y)",
        "x.scatter(3, index(y, 5)[..., :1], y)",
        "x.scatter(1, index(y, 4), 2.0, reduce='multiply')",
        "x.index_add(3, index(y[0, 0, 0], 4), y, alpha=2)",
        "x.index_put((index(y[:, 0, 0], 1), index(y[:, 1, 0], 4)), y[0, 0], accumulate=True)",
    ],
    "attention": [
        "F.scaled_dot_product_attention(x, y, y, y[..., :1].mT > 0.5)",
        "F.scaled_dot_product_attention(x, y, y, (y[..., :1].mT * (x[..., :1] > 0)).relu().log())",
        "F.scaled_dot_product_attention(x[:, :, 1:], y, y, is_causal=True, scale=0.3)",
        "F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], enable_gqa=True)",
        "F.scaled_dot_product_attention(x[0], y[0], y[0])",
    ],
    "arithmetic": [
        *words("torch.$(x, y)", "atan2 floor_divide remainder fmod maximum minimum xlogy"),
        *words("torch.$(x, y)", "logaddexp logaddexp2 heaviside isclose logical_xor pow"),
        *words("torch.$(whole(x), odd(y))", "floor_divide remainder fmod div bitwise_xor"),
        *each("torch.div(x, 0.1, rounding_mode='$')", "floor", "trunc"),
        *each("torch.div(whole(x) + 2**40, odd(y), rounding_mode='$')", "floor", "trunc"),
        *("x // 0.1", "x % 0.3", "x % -2", "2 % x", "whole(x) >> 1", "whole(x) << 2", "2**x"),
        *("x.clamp(y, 1 - y)", "x.clamp(1, -1)", "whole(x).clamp(-0.5, 1.5)", "x.lerp(y, 0.3)"),
        *("torch.add(x, y, alpha=2)", "torch.rsub(x, y, alpha=2)", "x.addcdiv(x, y, value=2)"),
        *("(x > 0) + (y > 0)", "(x > 0) * (y > 0)", "whole(x) ** 3", "x.round(decimals=1)"),
        "torch.arange(0.1, 1.1, 0.1) + torch.linspace(0, 1, 10)",
        "torch.arange(0.5, x.shape[3], 0.7)",
        *("whole(x) % 2.5", "whole(x).int() // 3", "x.double() // y", "7 // odd(x)"),
        "torch.arange(x.shape[3], 0, -2)",
    ],
    "functions": [
        *words("torch.$(x)", "log1p expm1 sign signbit round trunc frac erfc sinc logit exp2"),
        *words("torch.$(x)", "log2 log10 rsqrt isfinite nan_to_num asinh atanh sigmoid deg2rad"),
        *words("F.$(x)", "softplus logsigmoid mish silu gelu elu selu celu hardswish hardsigmoid"),
        *words("F.$(x)", "relu6 softsign tanhshrink softshrink hardshrink leaky_relu hardtanh"),
        *("F.softplus(x, 2, 1)", "F.glu(x, 1)", "F.threshold(x, 0.5, 2)", "F.prelu(x, fixed(4))"),
        *("F.gelu(x, approximate='tanh')", "x.bool()", "x.half().float()", "F.elu(x, 2)"),
    ],
    "reductions": [
        *words("torch.$(x, -1)", "sum mean amax max min argmax argmin logsumexp std var any"),
        *words("torch.$(x, 2)", "cumsum logcumsumexp softmax log_softmax nansum all"),
        *words("torch.$(x)", "sum max argmax std count_nonzero"),
        *each("torch.linalg.vector_norm(x, $, (1, 3))", 0, 1, 2, 3, "torch.inf", "-torch.inf"),
        *("x.sort(-1, descending=True).values", "x.sort(2).values", "x.mean((0, 2), True)"),
        *("x.topk(3).values", "x.topk(2, 1, largest=False).values", "x.var(1, correction=2)"),
        *("(x > 0).sum(1)", "(x > 0).cumsum(-1)", "whole(x).int().mul(2**24).sum()"),
        *("(x > 0).mean(1, dtype=torch.float32)", "x.sum(1, dtype=torch.float64)"),
        *("F.normalize(x)", "F.cosine_similarity(x, y)", "F.pairwise_distance(x, y)"),
    ],
    "rearranging": [
        *each("x.roll($, 3)", 2, -3, 11, -40),
        *("x.roll(5)", "x.flip(1, -1)", "x.triu(1)", "x.tril(-2)", "x.diagonal(1, 2, 3)"),
        *("x.repeat(2, 1, 1, 2)", "x.repeat_interleave(2, -1)", "x.repeat_interleave(3, 1)"),
        *("x.unfold(3, 3, 2)", "x[..., -20:20:3]", "x[:, :, 1:-1, -1]", "x.narrow(3, -3, 2)"),
        *("x[:, [2, 0], :, [1, -1]]", "x.gather(3, index(y, 5))", "x.chunk(3, 1)", "x.unbind(1)"),
        *("x.squeeze(1)", "x[:, :1].squeeze((1, 2))", "x.diff(dim=2)", "x.rot90(1, (2, 3))"),
        *("x.masked_fill(y > 0, 2)", "x.masked_scatter(y > 0, y)", "x[y > 0]", "x.nonzero()"),
        *each("F.pad(x, (2, 1, 0, 3), '$')", "constant", "reflect", "replicate", "circular"),
        *("F.pad(x, (-1, 2))", "F.pixel_shuffle(x, 2)", "F.unfold(x, 2, 2, 1, 2)"),
        *("F.one_hot(index(x, 5), 5)", "F.embedding(index(x, 5), fixed(5, 2), padding_idx=1)"),
        "torch.bucketize(x.nan_to_num(), torch.tensor([-1.0, 0, 0, 2]), right=True)",
        "x.slice_scatter(y[..., 1::2], 3, 1, None, 2)",
        "x.index_fill(1, index(y[0, 0, 0], 4), 3)",
    ],
    "windows": [
        *each("F.avg_pool2d(x, 3, 2, 1, $)", "False, False", "True, True", "True, False, 2"),
        *each("F.max_pool2d(x, $, return_indices=True)", 2, "3, 2, 1, 1, True", "2, 3, 1, 1, True"),
        *("F.avg_pool1d(x[0], 2, 3, 1, True)", "F.avg_pool3d(x, 2, divisor_override=3)"),
        *("F.max_pool2d(x, 3, 2, ceil_mode=True)", "F.lp_pool2d(x, 2, 2)"),
        "F.max_pool1d(x[:, 0], 2, return_indices=True)",
        "F.conv2d(x, fixed(2, 2, 2, 3), padding='same', dilation=(1, 2), groups=2)",
        "F.conv_transpose2d(x, fixed(4, 1, 3, 3), fixed(2), 2, 1, 1, 2)",
        *("F.group_norm(x, 2, fixed(4))", "F.instance_norm(x)", "F.local_response_norm(x, 2)"),
        *("F.layer_norm(x.transpose(1, 3), [4])", "F.rms_norm(x.transpose(1, 3), [4])"),
        "F.batch_norm(x, None, None, fixed(4), training=True)",
    ],
    "resizing": [
        *(
            f"F.interpolate(x, {amount}, mode={mode!r})"
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
            for amount in ("(6, 11)", "(1, 1)", "scale_factor=2", "scale_factor=(0.7, 1.1)")
        ),
        *each("F.interpolate(x, $, mode='bilinear', align_corners=True)", 4, "scale_factor=1.5"),
        *words("F.interpolate(x, (4, 12), mode='$', antialias=True)", "bilinear bicubic"),
        "F.interpolate(x, scale_factor=0.7, mode='bilinear', antialias=True)",
        *words("F.interpolate(x, scale_factor=(1.1, 2.1), mode='$')", "nearest nearest-exact"),
        "F.interpolate(x, scale_factor=1.1, mode='bilinear', antialias=True)",
        "F.interpolate(x, scale_factor=1.1, mode='bilinear', align_corners=True)",
        "F.interpolate(x[..., :3], y.shape[2:], mode='bilinear')",
        "F.interpolate(x[0], scale_factor=2.3, mode='linear')",
        "F.interpolate(x[None], scale_factor=1.5, mode='trilinear')",
        *(
            f"F.grid_sample(x, y[:, :2].movedim(1, 3).tanh() * 1.3, {mode!r}, {edge!r}, False)"
            for mode, edge in (
                ("bilinear", "zeros"),
                ("bicubic", "border"),
                ("bilinear", "reflection"),
            )
        ),
    ],
    "products and losses": [
        *(
            "x @ y.mT",
            "torch.einsum('bchw,bdhw->bcd', x, y)",
            "torch.linalg.cross(x[:, :3], y[:, 1:], dim=1)",
        ),
        *(
            "torch.baddbmm(x[0, :, :, :1], x[0], y[0].mT, beta=0, alpha=2)",
            "torch.outer(x[0, 0, 0], y[0, 0, 0])",
        ),
        "torch.addmm(x[0, 0, :, :1], x[0, 0], y[0, 0].mT, beta=0.5, alpha=2)",
        *words("F.$(x, y)", "mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits"),
        "F.cross_entropy(x, index(y[:, 0], 4), fixed(4).abs(), ignore_index=1)",
        "F.cross_entropy(x, index(y[:, 0], 4), label_smoothing=0.2)",
        *(
            "F.cross_entropy(x, y.softmax(1))",
            "x[..., :4].prod(-1)",
            "F.kl_div(x, y.exp(), reduction='sum')",
        ),
        "F.nll_loss(x, index(y[:, 0], 4), reduction='none')",
    ],
}
ELEMENT_BY_ELEMENT = ("arithmetic", "functions", "reductions")
"""The families that are also given very large and small numbers, infinities and NaNs."""


class Expressions(torch.nn.Module):
    def __init__(self, expressions):
        super().__init__()
        self.functions = [eval(f"lambda x, y: {text}", dict(NAMES)) for text in expressions]

    def forward(self, x, y):
        return [pytree.tree_leaves(function(x, y)) for function in self.functions]


def inputs(with_extremes):
    """Normal numbers, and halves, which have ties and zeros."""
    rng = np.random.default_rng(0)
    for shape in SIZES:
        pair = 2 * rng.standard_normal((2, *shape), np.float32)
        yield pair
        yield np.rint(pair * 2) / 2 + 0
        if with_extremes:
            pair = pair * np.float32(10) ** rng.integers(-9, 3, pair.shape).astype(np.float32)
            special = rng.choice(np.float32([np.inf, -np.inf, np.nan, 0]), pair.shape)
            yield np.where(rng.random(pair.shape) < 0.08, special, pair)


def differences(expressions, with_extremes, device):
    """The first difference of each expression that has one."""
    net, found = Expressions(expressions).eval(), {}
    module = tl.compile(net, SPEC, SPEC, device=device)
    for x, y in inputs(with_extremes):
        results = iter(module(x, y, named=True).values())
        for text, tensors in zip(expressions, net(*map(torch.tensor, (x, y))), strict=True):
            for wanted, got in zip((t.numpy() for t in tensors), results, strict=False):
                if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                    found.setdefault(
                        text, f"{got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
                    )
                elif not (close := _is_close(got, wanted, text in FAMILIES["functions"])).all():
                    at = np.argmin(close)
                    given = f" of {x.flat[at]}, {y.flat[at]}" if got.shape == x.shape else ""
                    found.setdefault(
                        text, f"{got.flat[at]}, not {wanted.flat[at]}{given} {x.shape}"
                    )
    return found


def _is_close(got, wanted, is_one_function):
    if wanted.dtype.kind != "f":
        return got == wanted
    return np.isclose(got, wanted, 1e-3, 1e-6 if is_one_function else 1e-4, equal_nan=True)


if __name__ == "__main__":
    with tl.Device("reference") as reference:
        for family, texts in FAMILIES.items():
            for text in texts:
                if any(word in f"{family} {text}" for word in sys.argv[1:] or [""]):
                    try:
                        found = differences([text], family in ELEMENT_BY_ELEMENT, reference)
                    except tl.Error as error:
                        found = {text: f"refused: {str(error)[:260]}"}
                    for problem in found.values():
                        print(f"{text}: {problem}", flush=True)

"""Functions as users write them, with everyday Python in them, against the same code on arrays."""

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import floats
from helpers.snippets import assert_like_numpy, snippets

PIXELS = """
MEAN, STD = [0.485, 0.456, 0.406], (0.229, 0.224, 0.225)
def f(image):
    if not isinstance(image, np.ndarray):
        image = np.array(image)
    if image.dtype == np.uint8:
        image = image.astype(np.float32) / 255
    image -= MEAN
    image /= STD
    return image.transpose(2, 0, 1)[None]
---
def f(image):
    gray = np.dot(image[..., :3], [0.299, 0.587, 0.114])
    return np.clip(gray.round(), 0, 255).astype("uint8")
---
def f(image):
    height, width, _ = image.shape
    top, left = (height - 2) // 2, (width - 2) // 2
    return image[top : top + 2, left : left + 2, ::-1]
---
def f(image):
    h, w = image.shape[:2]
    rows, columns = (np.arange(4) * h / 4).astype(int), np.arange(4) * w // 4
    return image[rows][:, columns]
---
def f(image):
    h, w = image.shape[:2]
    return np.pad(image, ((0, -h % 4), (0, -w % 4), (0, 0)), constant_values=114)
---
def f(image):
    canvas = np.full((12, 12, 3), 114, image.dtype)
    canvas[: image.shape[0], : image.shape[1]] = image
    return canvas
---
def f(image):
    counts = np.bincount(image.ravel(), minlength=256)
    table = (counts.cumsum() * 255 / image.size).astype(np.uint8)
    return table[image]
---
def f(image):
    return (image + 100) // 2 - image[::-1] * 3
---
def f(image):
    r, g, b = (image[..., c].astype(np.uint32) for c in range(3))
    return r << 16 | g << 8 | b
---
def f(image):
    low, high = np.percentile(image, 2), np.percentile(image, 98)
    return (image - low) / np.maximum(high - low, 1e-6)
---
def f(image):
    return (image - image.min()) / (image.max() - image.min())
---
def f(image):
    ys, xs = np.where(image.sum(-1) > 200)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
---
def f(image):
    out = np.zeros_like(image, dtype=float)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], mode="edge")
    for dy, dx in itertools.product(range(3), repeat=2):
        out += padded[dy : dy + image.shape[0], dx : dx + image.shape[1]]
    return out / 9
---
def f(image):
    if np.issubdtype(image.dtype, np.integer):
        return image / np.iinfo(image.dtype).max
    return image
---
def f(image):
    image[..., 0], image[..., 2] = image[..., 2], image[..., 0]
    return image
---
def f(image):
    return np.clip(image, 0, image.shape[0] * 50) + (image < image.shape[1] * 40)
"""

TOKENS = """
def f(ids):
    mask = ids != 0
    return np.cumsum(mask, axis=1) * mask - 1
---
TABLE = np.random.default_rng(0).normal(size=(50, 4)).astype("f4")
def f(ids):
    mask = (ids > 0)[..., None]
    pooled = (tl.asarray(TABLE)[ids] * mask).sum(1) / np.maximum(mask.sum(1), 1)
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True).clip(1e-9)
---
def f(ids):
    hot = np.zeros((*ids.shape, 50), np.float32)
    hot[np.arange(ids.shape[0])[:, None], np.arange(ids.shape[1]), ids] = 1
    return hot
---
def f(ids):
    shifted = np.roll(ids, 1, axis=-1)
    shifted[:, 0] = 2
    shifted[shifted == 0] = -100
    return shifted
---
def f(ids):
    h = np.full(ids.shape[0], 14695981039346656037, np.uint64)
    for column in range(2):
        h = (h ^ ids[:, column].astype(np.uint64)) * 1099511628211
    return h % 1000
---
def f(ids):
    length = ids.shape[-1]
    allowed = np.tril(np.ones((length, length), dtype=bool)) & (ids != 0)[:, None]
    return np.where(allowed, 0, np.finfo(np.float32).min)
---
def f(ids):
    position, half = np.arange(ids.shape[1])[:, None], 4
    angle = position / 10000 ** (np.arange(half) / half)
    table = np.empty((ids.shape[1], 2 * half))
    table[:, 0::2], table[:, 1::2] = np.sin(angle), np.cos(angle)
    return table * math.sqrt(2 * half)
---
def f(ids):
    row = ids[0]
    keep = np.concatenate([[True], row[1:] != row[:-1]]) & ~np.isin(row, (0, 1))
    return row[keep]
---
def f(ids):
    counts = np.zeros((7, 7), int)
    np.add.at(counts, (ids[:, 0] % 7, ids[:, -1] % 7), 1)
    return counts.trace() / counts.sum()
---
def f(ids):
    last = (ids != 0).sum(axis=1) - 1
    return ids[np.arange(ids.shape[0]), last]
---
def f(ids):
    def step(state, token):
        return (state * 31 + token.item()) % 1_000_003, None
    return tl.scan(step, 7, ids[0])[0]
---
def f(ids):
    rows, length = ids.shape
    return ids * length**-0.5 + 2**rows + (length - rows) // -2 + abs(rows - 3) + 1 / length
"""

ROWS = """
@dataclasses.dataclass
class Config:
    temperature: float = 0.7
    top_k: int | None = 2
def f(logits, config=Config()):
    logits = logits / config.temperature
    if config.top_k is not None:
        logits[logits < np.sort(logits)[:, -config.top_k, None]] = -float("inf")
    logits -= logits.max(-1, keepdims=True)
    np.exp(logits, out=logits)
    return logits / logits.sum(-1, keepdims=True)
---
def f(logits):
    order = np.argsort(-logits, axis=-1)
    chances = np.exp(np.take_along_axis(logits, order, -1))
    return order * (np.cumsum(chances, -1) < 0.9 * chances.sum(-1)[:, None])
---
class Dense:
    def __init__(self, rng, width):
        self.w, self.b = rng.normal(size=(3, width)).astype("f4"), np.zeros(width, "f4")
    def __call__(self, x):
        assert x.ndim == 2 and x.shape[-1] == self.w.shape[0], f"bad shape {x.shape}"
        return x @ self.w + self.b
def relu(x):
    return np.maximum(x, 0, out=x)
rng = np.random.default_rng(0)
layers = [Dense(rng, 3), relu, Dense(rng, 3), np.tanh]
def f(x):
    return functools.reduce(lambda y, layer: layer(y), layers, x)
---
def tree_map(function, tree):
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(tree_map(function, each) for each in tree)
    return function(tree) if isinstance(tree, np.ndarray) else tree
def f(x):
    tree = tree_map(np.square, {"a": [x, x.sum()], "b": (x[0], x.shape[0])})
    return tree["a"][0] + tree["a"][1] + tree["b"][0] * tree["b"][1]
---
def pair(size):
    return (size, size) if isinstance(size, numbers.Integral) else tuple(size)
def f(x):
    return np.tile(x, pair(x.shape[0]))
---
def f(x):
    x = x.values if hasattr(x, "values") else x
    x = x.toarray() if hasattr(x, "toarray") else np.asarray(x, dtype=float)
    scale = x.std(axis=0)
    scale[scale == 0] = 1
    return (x - x.mean(axis=0)) / scale
---
def f(x):
    x = np.where(x > 1, np.nan, x)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(np.log(x)) + np.isnan(x).mean(0)
---
Box = collections.namedtuple("Box", "x y size")
def f(rows):
    box = Box(*rows.T)
    left, right = box.x - abs(box.size), box.x + abs(box.size)
    overlap = np.minimum(right[:, None], right) - np.maximum(left[:, None], left)
    return np.triu(overlap.clip(min=0), k=1).max(0) < 0.5
---
def f(x):
    boxes = x.copy()
    boxes[:, [0, 1]] -= x[:, [2]] / 2
    boxes[..., 2] += boxes[..., 0]
    return boxes[boxes[:, 2].argsort()[::-1][:2]]
---
def f(x):
    total = 0
    for weight, column in zip((1, 0.5, 0.25), x.T):
        total += weight * column
    first = total
    total *= 2
    return first + sum(x.T) + math.prod(x.shape)
---
def f(x):
    signal = x.ravel()
    signal = np.append(signal[0], signal[1:] - 0.97 * signal[:-1])
    return 10 * np.log10(abs(np.fft.rfft(signal, 8) * np.hanning(7)[1:-1]) ** 2 + 1e-3)
---
def f(x):
    scale = np.abs(x).max() / 127
    return np.round(x / scale).astype(np.int8) * scale
---
centres = np.eye(3)
def f(x):
    nearest = ((x[:, None] - centres) ** 2).sum(2).argmin(1)
    return np.stack([x[nearest == k].sum(0) for k in range(len(centres))])
---
def f(x):
    def step(hidden, row):
        gate = 1 / (1 + np.exp(-row - hidden))
        hidden *= gate
        hidden += (1 - gate) * np.tanh(row)
        return hidden, hidden
    return tl.scan(step, np.zeros(3, x.dtype), x)[1]
---
def f(x):
    labels = np.select([x[:, 0] > 1, x[:, 0] > 0], [2, 1], default=0)
    return labels + np.digitize(x[:, 1], bins=[-1, 0, 1]) * 10
---
def f(x):
    parts = {name: getattr(x, name)(axis=0) for name in ("min", "max", "mean")}
    return np.concatenate([parts[name] for name in sorted(parts)])
---
def f(x):
    best = x.max(1)
    score = best[0]
    best[0] = 0
    score += 1
    return best + score
---
def f(x):
    z = np.exp(1j * x)
    view = z
    z *= 2
    return view.real
---
def f(x):
    z = np.fft.rfft(x)
    z.real[:] = 0
    z[:, 0] = 1
    return np.fft.irfft(z, 3)
---
def f(x):
    weights = np.ones(3)
    total = x * weights
    weights[0] = 5
    return total + x * weights
---
def f(x):
    return (x == None).sum() + (x != None).sum() * 2
---
def f(x):
    grid = np.linspace(0, 1, x.shape[0], dtype=x.dtype)
    return np.interp(grid, [0, 0.5, 1], x[0]) + np.arange(x.shape[0], 0, -1)
"""


def images():
    return [np.random.default_rng(h).integers(0, 256, (h, 11 - h, 3), "u1") for h in (2, 5, 8)]


def tokens():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 50, (n, 7 - n)) * (rng.random((n, 7 - n)) < 0.8) for n in (1, 2, 5)]


@pytest.mark.parametrize("text", snippets(PIXELS))
def test_on_images(text, cpu):
    assert_like_numpy(text, cpu, tl.Spec(("height", "width", 3), "uint8"), images())


@pytest.mark.parametrize("text", snippets(TOKENS))
def test_on_tokens(text, cpu):
    assert_like_numpy(text, cpu, tl.Spec(("batch", "length"), "int64"), tokens())


@pytest.mark.parametrize("text", snippets(ROWS))
def test_on_rows_of_floats(text, cpu):
    calls = [floats(rows, 3, seed=rows).astype("f8") for rows in (4, 1, 3)]
    assert_like_numpy(text, cpu, tl.Spec(("rows", 3), "float64"), calls)

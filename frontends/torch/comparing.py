"""Compares what a program gives with what PyTorch gives, on inputs that are made up."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ...scheduler.ir.program import Array
from ...support.internals.torch_export import torch
from ..capture.spec import Spec
from .eager import Calls, private_copy, run_eagerly
from .guards import Sizes

TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-5}
"""Of an element, relative to its own size plus that of a large one among them."""
JITTERS = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-7}
"""The share by which inputs and weights are moved, to see how much a model amplifies rounding."""
JITTER_MARGIN = 10
"""A result may differ by this many times as much as PyTorch's own then does."""
_FAR = 1e100


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    inputs: Calls
    expected: Calls


def make_trial(
    module: Any, specs: Mapping[str, Spec], examples: Mapping[str, Array], sizes: Sizes, calls: int
) -> Trial | None:
    """Inputs of these sizes that the module takes, if it takes any of the usual kinds."""
    for inputs in _candidates(specs, examples, sizes, calls):
        if (expected := run_eagerly(private_copy(module), inputs)) is not None:
            return Trial(sizes, inputs, expected)
    return None


def _candidates(
    specs: Mapping[str, Spec], examples: Mapping[str, Array], sizes: Sizes, calls: int
) -> Iterator[Calls]:
    """Integers are 0 or 1, which suits indices and masks. An example is often all zeros or ones, so
    it stands in for floats only if the module takes no others.
    """
    rng = np.random.default_rng(0)

    def made_up(name: str, plain: bool) -> Array:
        shape, dtype = [sizes.get(size, size) for size in specs[name].shape], specs[name].dtype
        if name in examples and (plain or dtype.kind != "f"):
            return examples[name]
        if plain:
            return np.ones(shape, dtype)
        numbers = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        return np.asarray(numbers, dtype)

    for plain in (False, True):
        yield [[made_up(name, plain) for name in specs] for _ in range(calls)]


@dataclass(frozen=True)
class Comparison:
    module: Any
    is_random: bool
    """Then only the types and ranks of results can be compared."""
    has_halves: bool

    def difference(self, trial: Trial, results: Calls, names: Sequence[str]) -> str | None:
        """How `results` differ from the module's, if by more than rounding explains."""
        jittered = functools.cache(lambda: self._jittered(trial))
        for call, (given, wanted) in enumerate(zip(results, trial.expected, strict=True)):
            when = f" in call {call + 1}" if call else ""
            if len(given) != len(wanted):
                return f"there are {len(given)} outputs{when}, not {len(wanted)}"
            for at, (name, got, expected) in enumerate(zip(names, given, wanted, strict=True)):
                if got.dtype != expected.dtype:
                    return f"{name!r} is {got.dtype}{when}, not {expected.dtype}"
                if (got.ndim == expected.ndim and self.is_random) or _is_close(got, expected):
                    continue
                noise = max((_distance(run[call][at], expected) for run in jittered()), default=0)
                if _distance(got, expected) > JITTER_MARGIN * noise:
                    return f"{name!r} {_describe(got, expected)}{when}"
        return None

    def _jittered(self, trial: Trial) -> list[Calls]:
        """The module's results with its inputs and weights moved by a few rounding errors.

        Each move is made both ways, so that one of them crosses any threshold that rounding could.
        There are none for a module that does not repeat itself, whose changes would excuse all.
        """
        again = run_eagerly(private_copy(self.module), trial.inputs) or ()
        if not all(map(_is_close, chain(*again), chain(*trial.expected))):
            return []
        runs = (self._run_moved(trial.inputs, seed, sign) for seed in (0, 1) for sign in (1, -1))
        return [run for run in runs if run is not None]

    def _run_moved(self, calls: Calls, seed: int, sign: int) -> Calls | None:
        rng, own = np.random.default_rng(seed), private_copy(self.module)

        def moved(array: Array) -> Array:
            if array.dtype.name not in JITTERS:
                return array
            share = JITTERS["float16" if self.has_halves else array.dtype.name]
            factors = 1 + rng.uniform(-share, share, array.shape) * sign
            return np.asarray(array * factors, array.dtype)

        for weight in own.parameters():
            if str(weight.dtype).removeprefix("torch.") in JITTERS:
                weight.detach().copy_(torch.from_numpy(moved(weight.numpy(force=True))))
        return run_eagerly(own, [list(map(moved, inputs)) for inputs in calls])


def _is_close(got: Array, expected: Array) -> bool:
    if got.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(got, expected)
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    large, tolerance = np.quantile(finite, 0.9) if finite.size else 0, TOLERANCES[got.dtype.name]
    return bool(np.allclose(got, expected, tolerance, tolerance * large, equal_nan=True))


def _gaps(got: Array, expected: Array) -> Array:
    """A NaN or an infinity in place of a number counts as very far."""
    with np.errstate(all="ignore"):
        gaps = np.abs(got.astype(np.float64) - expected.astype(np.float64))
    same = (got == expected) | ((got != got) & (expected != expected))
    least = 0 if expected.dtype.kind == "f" else 1
    return np.where(same, 0, np.clip(np.nan_to_num(gaps, nan=_FAR), least, _FAR))


def _distance(got: Array, expected: Array) -> float:
    return float(np.sum(_gaps(got, expected))) if got.shape == expected.shape else _FAR


def _describe(got: Array, expected: Array) -> str:
    if got.shape != expected.shape:
        return f"has the shape {got.shape}, not {expected.shape}"
    worst = np.argmax(_gaps(got, expected))
    return f"has {got.flat[worst]!s} where PyTorch has {expected.flat[worst]!s}"

"""The arrays of a call: from files, from the command line or at random, and back to files."""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..frontends.capture.spec import Spec
from ..runtime.calls.signature import Signature
from ..scheduler.ir.program import Array
from .display import note, show_sizes, show_type

DEFAULT_BATCH, DEFAULT_SIZE = 1, 16
Specs = Mapping[str, Spec]


def gather_inputs(
    signature: Signature, arguments: Sequence[str], sizes: Mapping[str, int], fill: bool, seed: int
) -> tuple[list[Array], dict[str, int]]:
    """The inputs in order, and the sizes that were guessed for them.

    With no `arguments`, or with `fill`, those not given are random.
    """
    specs, given = signature.inputs, _read_arguments(signature.input_names, arguments)
    missing = [name for name in specs if name not in given]
    if missing and arguments and not fill:
        raise InputError(f"no value for {', '.join(missing)}: give one, or add --random")
    arrays = {n: signature.convert(at, given[n]) for at, n in enumerate(specs) if n in given}
    signature.measure([arrays[name].shape if name in arrays else None for name in specs])
    known = _bind(specs, {name: array.shape for name, array in arrays.items()}, sizes)
    sizes = complete_sizes(specs, known)
    generator = np.random.default_rng(seed)
    for name in missing:
        shape, dtype = [sizes.get(size, size) for size in specs[name].shape], specs[name].dtype
        note(f"random input {name}: {show_type(dtype, shape)}")
        try:
            # Zeros and ones are valid as indices and as masks alike.
            real = dtype.kind == "f"
            values = generator.standard_normal(shape) if real else generator.integers(2, size=shape)
        except ValueError as error:
            raise InputError(f"cannot make input {name!r}: {error}") from None
        arrays[name] = values.astype(str if dtype.kind == "O" else dtype)
    guessed = {name: size for name, size in sizes.items() if name not in known}
    return [arrays[name] for name in specs], guessed


@contextlib.contextmanager
def blaming(guessed: dict[str, int]) -> Iterator[None]:
    """Says so, if a call refuses inputs whose sizes the command chose itself."""
    try:
        yield
    except InputError as error:
        if guessed:
            error.add_note(
                f"The sizes {show_sizes(guessed)} were only a guess. Give ones that the model "
                "takes, with --size NAME=NUMBER or --shape INPUT=1x3x224x224."
            )
        raise


def _read_arguments(names: Sequence[str], arguments: Sequence[str]) -> dict[str, Any]:
    pairs: list[tuple[str, Any]] = []
    unnamed: list[Any] = []
    for argument in arguments:
        # Both names and paths may hold "=".
        name = max((n for n in names if argument.startswith(f"{n}=")), key=len, default=None)
        if name is None and "=" in argument and not Path(argument).exists():
            pairs.append((argument.partition("=")[0], None))
            continue
        value = _read_value(argument if name is None else argument[len(name) + 1 :])
        if isinstance(value, dict) and name is None:
            # These are the names that np.savez gives to arrays that have none.
            if list(value) == [f"arr_{n}" for n in range(len(value))] and "arr_0" not in names:
                unnamed += value.values()
            else:
                pairs += value.items()
        elif isinstance(value, dict):
            raise InputError(f"{argument}: an .npz file names its arrays, so give it by itself")
        elif name is None:
            unnamed.append(value)
        else:
            pairs.append((name, value))
    given: dict[str, Any] = {}
    for name, value in pairs:
        if name not in names:
            raise InputError(f"there is no input {name!r}, only {', '.join(names) or 'none'}")
        if name in given:
            raise InputError(f"input {name!r} is given twice")
        given[name] = value
    others = [name for name in names if name not in given]
    if len(unnamed) > len(others):
        raise InputError(f"expected {len(names)} inputs, but got {len(given) + len(unnamed)}")
    return given | dict(zip(others, unnamed, strict=False))


def _read_value(text: str) -> Any:
    """An array, a number, a list, or a dict of arrays by name."""
    try:
        if isinstance(value := json.loads(text), int | float | list):
            return value
    except (ValueError, RecursionError):
        pass
    try:
        with Path(text).expanduser().open("rb") as file:
            if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise ValueError("it is not an .npy or .npz file")
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {text}: {reason}") from None


def parse_sizes(specs: Specs, sizes: Sequence[str], shapes: Sequence[str]) -> dict[str, int]:
    """The values that --size and --shape give to named sizes."""
    named = list(complete_sizes(specs, {}))
    found: dict[str, int] = {}
    for text in sizes:
        name, _, number = text.rpartition("=")
        if not name or not number.isdecimal():
            raise InputError(f"--size takes NAME=NUMBER, but got {text!r}")
        if name not in named:
            raise InputError(f"there is no size {name!r}, only {', '.join(named) or 'fixed ones'}")
        found[name] = int(number)
    for text in shapes:
        name, _, numbers = text.rpartition("=")
        if not name or not re.fullmatch(r"\d+([x,] ?\d+)*", numbers):
            raise InputError(f"--shape takes INPUT=2x128, but got {text!r}")
        if name not in specs:
            raise InputError(f"there is no input {name!r}, only {', '.join(specs) or 'none'}")
        found = _bind(specs, {name: tuple(map(int, re.findall(r"\d+", numbers)))}, found)
    return found


def _bind(
    specs: Specs, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]
) -> dict[str, int]:
    found = dict(sizes)
    for name, shape in shapes.items():
        for size, number in zip(specs[name].shape, shape, strict=False):
            if isinstance(size, str):
                found.setdefault(size, number)
        expected = tuple(found.get(size, size) for size in specs[name].shape)
        if expected != shape:
            raise InputError(f"input {name!r} must have shape {expected}, but has shape {shape}")
    return found


def complete_sizes(specs: Specs, sizes: Mapping[str, int]) -> dict[str, int]:
    """A value for every named size. One that leads a shape of several axes is taken for a batch.

    Exporters name some sizes as sums, such as "past + length", and "n.1" is another "n".
    """
    batches = {spec.shape[0] for spec in specs.values() if len(spec.shape) > 1}
    names = [size for spec in specs.values() for size in spec.shape if isinstance(size, str)]

    def value(name: str) -> int:
        terms = [term.strip() for term in name.split("+")]
        first, _, number = name.rpartition(".")
        if name in sizes:
            return sizes[name]
        if number.isdecimal() and first in names:
            return value(first)
        if len(terms) > 1:
            return sum(int(term) if term.isdecimal() else value(term) for term in terms)
        return DEFAULT_BATCH if name in batches else DEFAULT_SIZE

    return {name: value(name) for name in names}


def check_output_path(path: Path, names: Sequence[str]) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"--output must end in .npy or .npz, but got {path}")
    if path.suffix == ".npy" and len(names) != 1:
        raise InputError(f"an .npy file holds one array, but there are {len(names)}: use .npz")


def plain(result: Any) -> Array:
    """An array that a file can hold without pickling. A list of dicts becomes one of records."""
    if isinstance(result, list):
        fields = [(str(key), np.float32) for key in (result[0] if result else ())]
        return np.array([tuple(row.values()) for row in result], fields)
    return np.asarray(result, str if result.dtype == object else None)


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix == ".npy":
        np.save(path, next(iter(outputs.values())))
        return
    # Not np.savez, which takes names as keywords, and so has some that it cannot take.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)

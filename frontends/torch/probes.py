"""The sizes at which a model is exported, and compared with PyTorch."""

import math
from collections.abc import Iterator, Mapping

from ..capture.spec import Spec
from .guards import Sizes, all_hold
from .paths import Path

EXAMPLE_SIZES = ((64, 32), (7, 2), (224, 32))
"""The exporter needs an example, and a model may reject some sizes. Each is a first and a step."""
MAX_SIZE = 4096
MAX_ELEMENTS = 2**21
"""No other path is looked for past that size, or past inputs of this many elements."""


def example_sizes(specs: Mapping[str, Spec]) -> list[Sizes]:
    """Within each, all differ so that the exporter takes none for equal. A batch is small."""
    shapes = [spec.shape for spec in specs.values()]
    batches = {shape[0]: None for shape in shapes if shape[1:] and isinstance(shape[0], str)}
    others = {n: None for shape in shapes for n in shape if isinstance(n, str) and n not in batches}
    small = {label: 2 + number for number, label in enumerate(batches)}
    return [
        small | {label: first + step * number for number, label in enumerate(others)}
        for first, step in (EXAMPLE_SIZES if others else EXAMPLE_SIZES[:1])
    ]


def usual_sizes(example: Sizes) -> Iterator[Sizes]:
    """Those at which a mistake in a translation or in a guard tends to show."""
    yield from ({**example, label: 1} for label in example)
    yield dict.fromkeys(example, 1)
    yield {label: 2 + number for number, label in enumerate(example)}  # A mean hides less here.
    yield {label: size + 1 for label, size in example.items()}
    yield {label: size // 2 + 3 if size > 8 else size for label, size in example.items()}
    yield from ({**example, label: 0} for label in example)


def special_sizes(sizes: Sizes) -> Sizes:
    return {label: size for label, size in sizes.items() if size < 2}


def sizes_beyond(path: Path, specs: Mapping[str, Spec]) -> Iterator[Sizes]:
    """For each size, the nearest below and above the path's example at which a guard fails."""
    for label, start in path.example.items():
        for values in (range(start - 1, 0, -1), range(start + 1, MAX_SIZE + 1)):
            for sizes in ({**path.example, label: value} for value in values):
                shapes = ([sizes.get(n, n) for n in spec.shape] for spec in specs.values())
                if sum(map(math.prod, shapes)) > MAX_ELEMENTS:
                    break
                if not all_hold(path.guards, sizes):
                    yield sizes
                    break

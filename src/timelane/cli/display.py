"""What the command shows. Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """`text` with escapes for what a terminal would obey, since names come from files."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def show_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{int(unit != 'B')}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def show_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def show_type(dtype: Any, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def show_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def print_table(rows: Iterable[Sequence[object]], align: str, indent: str = "") -> None:
    """`align` has a "<" or ">" for each column. Nothing is wrapped or cut, so that grep works."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        parts = map("{:{}{}}".format, row, align, widths)
        print(indent + "  ".join(parts).rstrip())

"""Draws a plan as SVG. Time runs down: each wave is a row, with its slab's contents beside it."""

import math
from xml.etree.ElementTree import Element, SubElement, tostring

from .display import counted, printable, show_bytes
from .plan import Plan, Region

WIDTH, MARGIN, ROW, INDENT = 1000, 20, 20, 18
SLAB_LEFT = 520
GAP = 3
MAX_HEADING = 24
CHARACTER = 6.1
"""The width of a character of the small, monospaced type."""

INK, FAINT, LINE, PANEL, STRIPE = "#1f2933", "#616e7c", "#cbd2d9", "#f8fafb", "#edf1f4"
KERNEL, HOST = "#d5e5f9", "#9a4f0a"
TENSORS = ("#a7dcc5", "#f7d794", "#f2b8b5", "#cdbff0", "#a8d8ea", "#d3e29f", "#f3c1dd")


def draw(plan: Plan, title: str, subtitle: str) -> str:
    canvas = _Canvas()
    canvas.text(MARGIN, 32, title, size=18)
    canvas.text(MARGIN, 52, subtitle, FAINT)
    top = 68
    for step in plan.steps:
        left = MARGIN + INDENT * min(step.depth, 8)
        if isinstance(step, Region):
            top = canvas.region(step, left, top) + 8
        else:
            canvas.text(left + 2, top + 13, step.text, HOST)
            top += ROW + 2
    return canvas.finish(canvas.legend(top) + MARGIN // 2)


class _Canvas:
    def __init__(self) -> None:
        self._types: dict[str, int] = {}
        self._root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"})
        self._root.set("font-family", "DejaVu Sans Mono, Menlo, Consolas, monospace")
        self._add("rect", width="100%", height="100%", fill="white")

    def _add(self, tag: str, **attributes: object) -> Element:
        texts = {
            key.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for key, value in attributes.items()
        }
        element = SubElement(self._root, tag, texts)
        element.tail = "\n"
        return element

    def text(
        self, x: float, y: float, text: str, fill: str = INK, size: int = 12, anchor: str = "start"
    ) -> Element:
        element = self._add("text", x=x, y=y, fill=fill, font_size=size, text_anchor=anchor)
        element.text = printable(text)
        return element

    def _box(self, place: tuple[float, ...], fill: str, labels: list[str], tip: str) -> None:
        """A box with the first of `labels` that fits, and a `tip` for the pointer."""
        x, y, width, height = place
        box = self._add("rect", x=x, y=y, width=max(width, 1.5), height=height, rx=2, fill=fill)
        SubElement(box, "title").text = printable(tip)
        room = (width - 4) / CHARACTER
        if label := next((each for each in labels if len(printable(each)) <= room), None):
            middle = x + width / 2, y + height / 2 + 3.5
            self.text(*middle, label, size=10, anchor="middle").set("pointer-events", "none")

    def region(self, region: Region, left: int, top: int) -> int:
        """Returns where it ends."""
        right, rows = WIDTH - MARGIN, top + 48
        bottom = rows + ROW * len(region.waves) + 8
        size = {"width": right - left, "height": bottom - top}
        self._add("rect", x=left, y=top, rx=5, fill=PANEL, stroke=LINE, **size)
        dispatches = counted(sum(map(len, region.waves)), "dispatch")
        summary = f"{dispatches} in {counted(len(region.waves), 'wave')}"
        self.text(left + 10, top + 20, f"region {region.name[:24]}: {summary}")
        self.text(left + 10, rows - 8, "wave", FAINT, 10)
        for number, wave in enumerate(region.waves):
            y = rows + ROW * number
            if number % 2 == 0:
                self._add("rect", x=left + 1, y=y, width=right - left - 2, height=ROW, fill=STRIPE)
            self.text(left + 34, y + 14, str(number + 1), FAINT, 10, "end")
            if heading := region.headings[number][-MAX_HEADING:]:
                self.text(left + 44, y + 14, heading, HOST, 10)
            self._wave(wave, left + 44 + math.ceil(CHARACTER * len(heading)), y)
        self._slab(region, top, rows)
        return bottom

    def _wave(self, wave: list[tuple[str, str]], left: int, top: int) -> None:
        pitch = min((SLAB_LEFT - 16 - left) / max(len(wave), 1), 220)
        room = int((pitch - GAP - 4) / CHARACTER)
        for number, (kernel, location) in enumerate(wave):
            place = left + pitch * number, top + 2, pitch - GAP, ROW - 4
            labels = [kernel, kernel[: max(room - 1, 2)] + "…"]
            self._box(place, KERNEL, labels, f"{kernel} {location}".strip())

    def _slab(self, region: Region, top: int, rows: int) -> None:
        if not region.slab_bytes:
            self.text(SLAB_LEFT, top + 20, "no slab", FAINT)
            return
        width = WIDTH - MARGIN - 12 - SLAB_LEFT
        held = counted(len(region.temporaries), "tensor")
        total = show_bytes(sum(each.nbytes for each in region.temporaries))
        heading = f"slab: {show_bytes(region.slab_bytes)} holds {held}, {total} in all"
        self.text(SLAB_LEFT, top + 20, heading)
        for share, anchor in ((0.0, "start"), (0.5, "middle"), (1.0, "end")):
            offset = show_bytes(share * region.slab_bytes)
            self.text(SLAB_LEFT + share * width, rows - 8, offset, FAINT, 10, anchor)
        scale = width / region.slab_bytes
        for tensor in region.temporaries:
            x, y = SLAB_LEFT + tensor.offset * scale, rows + ROW * tensor.first + 1
            place = x, y, tensor.nbytes * scale - 2, ROW * (tensor.last - tensor.first + 1) - 2
            size = show_bytes(tensor.nbytes)
            colour = TENSORS[self._types.setdefault(tensor.type, len(self._types)) % len(TENSORS)]
            tip = f"{tensor.type}, {size} at offset {tensor.offset}"
            shape = tensor.type[tensor.type.index("[") :].replace(", ", ",")
            self._box(place, colour, [tensor.type, shape, size], tip)

    def legend(self, top: int) -> int:
        """Names the colours, if each stands for one type. Returns where it ends."""
        if not 0 < len(self._types) <= len(TENSORS):
            return top
        left: float = MARGIN
        for type, colour in zip(self._types, TENSORS, strict=False):
            width = 18 + CHARACTER * len(type)
            if left + width > WIDTH - MARGIN:
                left, top = MARGIN, top + ROW
            self._add("rect", x=left, y=top + 5, width=12, height=12, rx=2, fill=colour)
            self.text(left + 18, top + 15, type, FAINT, 10)
            left += width + MARGIN
        return top + ROW

    def finish(self, height: int) -> str:
        self._root.attrib |= {"width": str(WIDTH), "height": str(height)}
        self._root.set("viewBox", f"0 0 {WIDTH} {height}")
        return tostring(self._root, "unicode") + "\n"

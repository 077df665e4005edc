"""Decodes a picture for a classifier. Worker processes import this, so it imports little."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SIDE, RESIZED_SIDE = 224, 256


def decode(path: Path) -> np.ndarray:
    """The middle of the picture, upright, as bytes of shape [224, 224, 3]."""
    with Image.open(path) as stored:
        stored.draft("RGB", (RESIZED_SIDE, RESIZED_SIDE))  # A JPEG decodes faster at a small scale.
        image = ImageOps.exif_transpose(stored).convert("RGB")
    half = min(image.size) * SIDE / RESIZED_SIDE / 2
    x, y = image.width / 2, image.height / 2
    middle = x - half, y - half, x + half, y + half
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, middle))

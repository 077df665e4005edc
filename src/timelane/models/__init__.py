"""Transformers in plain NumPy, compiled straight from their checkpoints."""

from .checkpoint import Checkpoint
from .decoder import Decoder
from .encoder import Encoder
from .tasks import compile

__all__ = ["Checkpoint", "Decoder", "Encoder", "compile"]

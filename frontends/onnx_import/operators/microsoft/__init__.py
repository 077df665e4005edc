"""The operators that onnxruntime's optimiser, quantisers and model builder write for a CPU."""

from . import attention, fused, grouped_attention, norms, quantization

__all__ = ["attention", "fused", "grouped_attention", "norms", "quantization"]

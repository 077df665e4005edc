"""The operators of ai.onnx.ml, which scikit-learn, XGBoost and LightGBM are exported to."""

from . import encoders, linear, trees

__all__ = ["encoders", "linear", "trees"]

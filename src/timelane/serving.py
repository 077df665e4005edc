"""The application behind `timelane serve`, to mount in your own. Needs the `serve` extra."""

from .runtime.serving.app import create_app
from .runtime.serving.limits import Limits

__all__ = ["Limits", "create_app"]

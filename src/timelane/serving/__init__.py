"""The application behind `timelane serve`, to mount in your own. Needs the `serve` extra."""

from .app import create_app
from .limits import Limits

__all__ = ["Limits", "create_app"]

"""The application behind `timelane serve`, to mount in your own. Needs the `serve` extra."""

from typing import TYPE_CHECKING

from .limits import Limits

__all__ = ["Limits", "create_app"]

# The command reads its defaults from `Limits`, and must start without the extra.
if TYPE_CHECKING:
    from .app import create_app
else:

    def __getattr__(name: str) -> object:
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .app import create_app

        return create_app

from support.devices import *  # noqa: F403

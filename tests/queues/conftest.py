from helpers.devices import *  # noqa: F403

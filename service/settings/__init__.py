"""The server's settings. Each is a flag of `stopline serve`, an environment variable, and a key of the config file.

`stopline --help` imports this package, so its modules import slow libraries only inside the functions that need them.
"""

from service.settings.command_line import add_flags
from service.settings.reading import read_settings
from service.settings.table import DEFAULT_MODEL, DEFAULT_PORT, PREFIX, Settings, flag_of, variable_of
from service.settings.values import adapter_name, seconds, some_seconds, whole_number

__all__ = [
    "DEFAULT_MODEL",
    "DEFAULT_PORT",
    "PREFIX",
    "Settings",
    "adapter_name",
    "add_flags",
    "flag_of",
    "read_settings",
    "seconds",
    "some_seconds",
    "variable_of",
    "whole_number",
]

"""Show the Python parameters in the library's messages as the flags of the running command."""

import logging
import re
from collections.abc import Mapping

import click

# `name` or `name=value`, as the library writes a parameter.
_PARAMETER_PATTERN = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]*))?`")


def list_flags(command: click.Command) -> dict[str, str]:
    """Return the flag of each option of `command` and its subcommands, by Python parameter name."""
    flags = {}
    for option in command.params:
        if isinstance(option, click.Option) and option.name:
            flag = max(option.opts, key=len)
            flags[option.name] = flag
            flags[flag.lstrip("-").replace("-", "_")] = flag
    for subcommand in getattr(command, "commands", {}).values():
        flags |= list_flags(subcommand)
    return flags


def replace_parameters(message: str, command: click.Command) -> str:
    """Return `message` with "`max_length=5`" as "--max-length 5", and so on."""
    flags = list_flags(command)
    return _PARAMETER_PATTERN.sub(lambda match: _format_flag(match, flags, command), message)


def _format_flag(match: re.Match[str], flags: Mapping[str, str], command: click.Command) -> str:
    name, value = match.groups()
    if name in flags:
        flag = flags[name]
    elif command.name == "train":  # Every setting of every method is a flag.
        flag = f"--{name.replace('_', '-')}"
    else:
        return match[0]
    return flag if value in (None, "True") else f"{flag} {value}"


class FlagFormatter(logging.Formatter):
    def __init__(self, command: click.Command) -> None:
        super().__init__()
        self._command = command

    def format(self, record: logging.LogRecord) -> str:
        return replace_parameters(super().format(record), self._command)

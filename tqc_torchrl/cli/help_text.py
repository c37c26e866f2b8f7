"""Formats --help."""

import shutil
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from tqc_torchrl.cli.reference import Argument, describe_arguments, describe_settings, get_summary, has_settings

# These are listed first, and must fit in a terminal of 24 rows.
_COMMON_NAMES = ("env", "preset", "frames", "seed", "seeds", "out", "device", "config")
_USAGE_WIDTH = 26
_MIN_WIDTH, _MAX_WIDTH = 60, 140


def format_program_help(commands: Mapping[str, Callable[..., Any]]) -> str:
    width = max(map(len, commands)) + 2
    summaries = [_wrap_columns(name, get_summary(command), width + 2) for name, command in commands.items()]
    usage = "usage: tqc COMMAND [--help]\n       tqc --version"
    return "\n".join([usage, "", "Truncated Quantile Critics on TorchRL.", "", *summaries])


def format_command_help(command: Callable[..., Any], program_name: str) -> str:
    arguments = describe_arguments(command)
    required = [argument.usage for argument in arguments if argument.is_positional or not argument.default]
    lines = [" ".join(["usage:", program_name, *required, "[FLAGS]"]), _wrap_columns("", get_summary(command), 0)]
    for topic, members in (_group_settings(arguments) if has_settings(command) else {"Arguments": arguments}).items():
        lines += ["", f"{topic}:", *map(_format_argument, members)]
    if has_settings(command):
        notes = "--no-NAME turns a boolean flag off. A default is followed by the presets that have another value."
        lines += ["", _wrap_columns("", notes, 0)]
    return "\n".join(lines)


def _group_settings(command_arguments: list[Argument]) -> dict[str, list[Argument]]:
    topics = {"Groups of runs": command_arguments} | describe_settings()
    arguments = {argument.name: argument for members in topics.values() for argument in members}
    groups = {"Common": [arguments[name] for name in _COMMON_NAMES]}
    for topic, members in topics.items():
        if remaining := [argument for argument in members if argument.name not in _COMMON_NAMES]:
            groups[topic] = remaining
    return groups


def _format_argument(argument: Argument) -> str:
    suffix = f" (default: {argument.default})" if argument.default else ""
    usage = argument.usage
    if not argument.metavar and argument.default != "off":
        usage = usage.replace("--", "--[no-]", 1)
    return _wrap_columns(usage, argument.description + suffix, _USAGE_WIDTH)


def _wrap_columns(label: str, text: str, indent_width: int) -> str:
    """Wrap `text` at column `indent_width`, with `label` to its left or, if that is too long, above it."""
    width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
    indent, label = " " * indent_width, f"  {label}  " if label else ""
    paragraph = textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return label + paragraph[len(label) :] if len(label) <= indent_width else f"{label.rstrip()}\n{paragraph}"

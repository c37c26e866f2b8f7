"""Refuses unknown flags and malformed values in one line. tyro's messages span many, and show defaults of None."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from tqc_torchrl.cli.reference import Argument, describe_arguments, describe_settings, format_flag, has_settings
from tqc_torchrl.config.suggestions import suggest_name
from tqc_torchrl.config.validation import parse_integer
from tqc_torchrl.errors import InputError

_FLAG = re.compile(r"(--?)([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_NUMBER_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "INT": (parse_integer, "an integer"),
    "FLOAT": (float, "a number"),
}


def validate_flags(command: Callable[..., Any], program_name: str, tokens: Sequence[str]) -> None:
    arguments = describe_arguments(command)
    if has_settings(command):
        arguments += [setting for settings in describe_settings().values() for setting in settings]
    flags = {argument.name: argument for argument in arguments if not argument.is_positional}
    tokens, given_names = list(takewhile("--".__ne__, tokens)), set()
    for index, token in enumerate(tokens):
        if not (match := _match_flag(token)):
            continue
        name = match[2].replace("-", "_")
        flag = flags.get(name) or flags.get(name.removeprefix("no_"))
        if flag is None or match[1] == "-" or (flag.metavar and flag.name != name):
            suggestion = suggest_name(name, flags)
            hint = f"Did you mean {format_flag(suggestion)}?" if suggestion else f"See `{program_name} --help`."
            raise InputError(f"Unknown flag {match[1]}{match[2]}. {hint}")
        following = list(takewhile(lambda value: not _match_flag(value), tokens[index + 1 :]))
        _validate_values(flag, following if match[3] is None else [match[3]])
        given_names.add(name)
    if missing := [flag.usage for name, flag in flags.items() if not flag.default and name not in given_names]:
        raise InputError(f"{program_name} requires {missing[0]}.")


def _match_flag(token: str) -> re.Match[str] | None:
    return None if token == "-inf" else _FLAG.fullmatch(token)


def _validate_values(flag: Argument, values: list[str]) -> None:
    """`values` are the tokens up to the next flag, so they may end with positional arguments."""
    kind, is_list = flag.metavar.removesuffix(" ..."), flag.metavar.endswith(" ...")
    if kind and not is_list and not values:
        raise InputError(f"{format_flag(flag.name)} requires a value: {flag.usage}.")
    for value in values if is_list else values[:1]:
        if value == "None":  # tyro reads it as an omitted optional value.
            continue
        if "|" in kind and value not in kind.split("|"):
            raise InputError(f"{format_flag(flag.name)} must be one of {kind.replace('|', ', ')}; got {value!r}.")
        if kind in _NUMBER_PARSERS:
            parse_number, description = _NUMBER_PARSERS[kind]
            try:
                parse_number(value)
            except ValueError as error:
                raise InputError(f"{format_flag(flag.name)} must be {description}, got {value!r}.") from error

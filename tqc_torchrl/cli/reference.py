"""Describes each command's arguments, for both --help and the configuration reference.

A setting's topic is the last comment of the form ``# Topic.`` above its field, and its description is the string below
the field. A command's arguments are described under ``Args:`` in its docstring. A final sentence that starts with
"By default" describes a default of None.
"""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tyro.conf import Positional, Suppress

from tqc_torchrl.config.presets import PRESETS, get_preset_values
from tqc_torchrl.config.schema import Bound, TQCConfig

_METAVARS: dict[Any, str] = {
    int: "INT",
    float: "FLOAT",
    str: "TEXT",
    bool: "",
    Path: "PATH",
    dict[str, Any]: "NAME=VALUE ...",
    dict[str, list[Any]]: "NAME=VALUE,VALUE ...",
    tuple[Bound, ...]: "LOW HIGH",
}
_EMPTY_VALUES: tuple[Any, ...] = (None, (), {})


@dataclass(frozen=True)
class Argument:
    """A flag or a positional argument. `metavar` is empty for a boolean flag, and `default` for a required one."""

    name: str
    metavar: str
    description: str
    default: str
    is_positional: bool = False

    @property
    def usage(self) -> str:
        if self.is_positional:
            return self.name.upper() + " ..." * self.metavar.endswith("...")
        return f"{format_flag(self.name)} {self.metavar}".rstrip()


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_summary(command: Callable[..., Any]) -> str:
    return str(command.__doc__).splitlines()[0]


def has_settings(command: Callable[..., Any]) -> bool:
    """Return whether `command` also takes the fields of `TQCConfig` as flags."""
    return "settings" in inspect.signature(command).parameters


def describe_arguments(command: Callable[..., Any]) -> list[Argument]:
    """Describe the parameters of `command`, without the fields of `TQCConfig`."""
    section = str(inspect.getdoc(command)).partition("Args:\n")[2]
    descriptions = dict(re.findall(r"^    (\w+): (.*(?:\n     +.*)*)", section, re.MULTILINE))
    arguments = []
    for name, parameter in inspect.signature(command).parameters.items():
        markers = getattr(parameter.annotation, "__metadata__", ())
        if name != "settings" and Suppress not in markers:
            argument = _describe_argument(name, parameter.annotation, descriptions.get(name, ""), parameter.default)
            arguments.append(replace(argument, is_positional=Positional in markers))
    return arguments


def describe_settings() -> dict[str, list[Argument]]:
    """Describe the fields of `TQCConfig`, by topic."""
    source = inspect.getsource(TQCConfig)
    source_lines, field_types = source.splitlines(), {field.name: field.type for field in fields(TQCConfig)}
    statements: list[Any] = ast.parse(source).body[0].body  # type: ignore[attr-defined]
    topics: dict[str, list[Argument]] = {}
    topic, config, preset_values = "Run", TQCConfig(), _get_formatted_preset_values()
    for statement, docstring in pairwise(statements):
        if isinstance(statement, ast.AnnAssign):
            if heading := re.fullmatch(r"\s*# (.*)\.", source_lines[statement.lineno - 2]):
                topic = heading[1]
            name, description = ast.unparse(statement.target), docstring.value.value
            argument = _describe_argument(name, field_types[name], description, getattr(config, name))
            if any(name in values for values in preset_values.values()):
                default = _format_preset_default(name, preset_values)
                argument = replace(argument, description=" ".join(description.split()), default=default)
            topics.setdefault(topic, []).append(argument)
    return topics


def _describe_argument(name: str, annotation: Any, description: str, default: Any) -> Argument:
    description = " ".join(description.split())
    default_text = "" if default is inspect.Parameter.empty else _format_value(default)
    if default in _EMPTY_VALUES and (match := re.fullmatch(r"(.*) By default,? (.*)\.", description)):
        description, default_text = match.groups()
    return Argument(name, _get_metavar(annotation), description, default_text)


def _get_formatted_preset_values() -> dict[str, dict[str, str]]:
    """Map each preset, the default one first, to its non-empty values for an env without task-specific ones."""
    formatted = {}
    for preset in sorted(PRESETS, key=lambda name: name != TQCConfig.preset):
        config = TQCConfig(env="", preset=preset)  # type: ignore[arg-type]
        values, two_env_values = (get_preset_values(replace(config, num_envs=count)) for count in (1, 2))
        formatted[preset] = {
            name: _format_value(value) + " x num_envs" * (value != two_env_values[name])
            for name, value in values.items()
            if value not in _EMPTY_VALUES
        }
    return formatted


def _format_preset_default(name: str, preset_values: dict[str, dict[str, str]]) -> str:
    """Return the default preset's value, then each other value with the presets that have it."""
    presets_by_value: dict[str, list[str]] = {}
    for preset, values in preset_values.items():
        presets_by_value.setdefault(values.get(name, _format_value(None)), []).append(preset)
    default, *other_values = presets_by_value
    return "; ".join([default, *(f"{', '.join(presets_by_value[value])}: {value}" for value in other_values)])


def _format_value(value: Any) -> str:
    """Format `value` as it would be written on the command line."""
    if value in _EMPTY_VALUES:
        return "not set"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(_format_value, value))
    if isinstance(value, int) and value >= 10_000:
        return f"{value:_}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _get_metavar(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _get_metavar(next(argument for argument in arguments if argument is not NoneType))
    if origin is Literal:
        return "|".join(map(str, arguments))
    if origin in (tuple, list) and annotation not in _METAVARS:
        return f"{_get_metavar(arguments[0])} ..."
    return _METAVARS[annotation]

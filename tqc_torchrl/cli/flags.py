"""Argument parsing."""

import argparse
import ast
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tqc_torchrl.cli.flag_validation import validate_flags
from tqc_torchrl.cli.help_text import format_command_help
from tqc_torchrl.cli.reference import has_settings
from tqc_torchrl.config.schema import Bound, TQCConfig
from tqc_torchrl.config.sweep import normalize_sweep
from tqc_torchrl.config.toml_file import read_overrides
from tqc_torchrl.config.validation import convert_field_types, parse_integer
from tqc_torchrl.errors import InputError

_INTEGER_SPEC = PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=lambda tokens: parse_integer(tokens[0]),
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
_BOUNDS_SPEC = PrimitiveConstructorSpec(  # The config converts the strings.
    nargs=2,
    metavar="LOW HIGH",
    instance_from_str=tuple,
    is_instance=lambda value: isinstance(value, tuple),
    str_from_instance=lambda bounds: list(map(str, bounds)),
)

# tyro requires a value for an optional boolean, so --name and --no-name are expanded to one.
_BOOLEAN_FLAGS = {
    f"--{prefix}{name}".replace("_", "-"): [f"--{name}", str(not prefix)]
    for name in ["batch_agents", *(field.name for field in fields(TQCConfig) if field.type == bool | None)]
    for prefix in ("", "no-")
}


def call_with_flags(command: Callable[..., Any], program_name: str, arguments: Sequence[str]) -> Any:
    """Call `command` with the parsed `arguments`. A ``--config`` file supplies the defaults of a training command."""
    if {"-h", "--help"} & set(arguments):
        print(format_command_help(command, program_name))
        return None
    validate_flags(command, program_name, arguments)
    signature = inspect.signature(command)
    defaults = _read_file_defaults(program_name, arguments) if has_settings(command) else {}
    registry = ConstructorRegistry()
    env_kwargs = defaults["settings"].env_kwargs if defaults else {}
    registry.primitive_rule(partial(_get_constructor_spec, env_kwargs, defaults.get("sweep", {})))

    # tyro reports a ValueError from the function that it calls as a usage error, so that function only binds.
    def bind_arguments(*args: Any, **kwargs: Any) -> Callable[[], Any]:
        return partial(command, *args, **kwargs)

    parameters = [p.replace(default=defaults.get(p.name, p.default)) for p in signature.parameters.values()]
    bind_arguments.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    bind_arguments.__doc__, bind_arguments.__annotations__ = command.__doc__, command.__annotations__
    tokens: list[str] = []
    for token, next_token in zip_longest(arguments, arguments[1:]):
        has_value = next_token in ("True", "False", "None")
        tokens += [token] if has_value else _BOOLEAN_FLAGS.get(token.replace("_", "-"), [token])
    options = [tyro.conf.HelptextFromCommentsOff]
    return tyro.cli(bind_arguments, prog=program_name, args=tokens, registry=registry, config=options)()


def _read_file_defaults(program_name: str, arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(program_name, add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    flag_names = {re.sub(r"^--(no[-_])?|=.*", "", token).replace("-", "_") for token in arguments if token[:2] == "--"}
    if not (path := parser.parse_known_args(arguments)[0].config):
        return {"settings": TQCConfig(), "explicit_names": tuple(flag_names)}
    overrides = read_overrides(path)
    seeds, sweep = overrides.pop("seeds", None), overrides.pop("sweep", {})
    if not isinstance(sweep, dict):
        raise InputError(f"sweep in {path} must be a table, such as [sweep] with learning_rate = [1e-3, 3e-4].")
    sweep = normalize_sweep(sweep | ({} if seeds is None else {"seed": seeds}))
    # A flag overrides the file's value for its setting, swept or not.
    sweep = {name: values for name, values in sweep.items() if name not in flag_names}
    settings = convert_field_types(TQCConfig(**overrides))
    config_file = Path(path).expanduser().absolute()
    # A run's config is data: the modules that it names must not be imported from its directory.
    is_run_config = config_file.with_name("run.json").exists()
    file_names_modules = any(
        name not in flag_names and (overrides.get(name) or name in sweep) for name in ("env", "wrappers")
    )
    return {
        "settings": settings,
        "seeds": tuple(sweep.pop("seed", ())),
        "sweep": sweep,
        "explicit_names": (*flag_names, *overrides),
        "untrusted_run": config_file.parent if is_run_config and file_names_modules else None,
    }


def _get_constructor_spec(
    env_kwargs: dict[str, Any], sweep: dict[str, list[Any]], info: PrimitiveTypeInfo
) -> PrimitiveConstructorSpec | None:
    if info.type == dict[str, Any]:
        return _create_mapping_spec("NAME=VALUE ...", env_kwargs, _parse_literal)
    if info.type == dict[str, list[Any]]:
        return _create_mapping_spec("NAME=VALUE,VALUE ...", sweep, _parse_literal_list)
    if info.type == tuple[Bound, ...]:
        return _BOUNDS_SPEC
    return _INTEGER_SPEC if info.type is int else None


def _create_mapping_spec(
    metavar: str, defaults: dict[str, Any], parse_value: Callable[[str], Any]
) -> PrimitiveConstructorSpec:
    def parse_tokens(tokens: list[str]) -> dict[str, Any]:
        mapping = {}
        for token in tokens:
            name, separator, text = token.partition("=")
            if not (separator and (name := name.replace("-", "_")).isidentifier()):
                raise ValueError(f"{token!r} is not name=value")
            if name in mapping:
                raise ValueError(f"{name} is given twice")
            mapping[name] = parse_value(text)
        return defaults | mapping

    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=metavar,
        instance_from_str=parse_tokens,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda mapping: [f"{name}={value!r}" for name, value in mapping.items()],
    )


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, true or false. Anything else is a string."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _parse_literal_list(text: str) -> list[Any]:
    """Split `text` at the commas outside brackets, and parse each item."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [_parse_literal(item.strip()) for item in items if item.strip()]

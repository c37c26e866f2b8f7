"""Reading and writing a config as TOML."""

import json
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import tomli_w

from tqc_torchrl.config.presets import FORMAT_2_VALUES, get_preset_values
from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.suggestions import format_setting_hint
from tqc_torchrl.config.validation import convert_field_types
from tqc_torchrl.errors import InputError
from tqc_torchrl.files import write_atomically


def write_config(config: TQCConfig, path: Path) -> None:
    """Write every setting except `out`, so that the file reproduces the run in any directory."""
    values = {name: value for name, value in asdict(config).items() if value is not None and name != "out"}
    with write_atomically(path) as file:
        tomli_w.dump(values, file)


def read_config(path: str | Path) -> TQCConfig:
    return parse_config(read_table(path), path)


def read_table(path: str | Path) -> dict[str, Any]:
    """Read a TOML file. Hyphens in top-level keys become underscores."""
    try:
        content = Path(path).expanduser().read_bytes()
        table = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply.") from error
    if not table:
        raise InputError(f"{path} contains no settings.")
    values = {name.replace("-", "_"): value for name, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path} contains a setting twice, once with hyphens and once with underscores.")
    return values


def parse_config(values: Mapping[str, Any], source: str | Path) -> TQCConfig:
    """Build a config from `values`. `source` names their origin in error messages."""
    known_names = [field.name for field in fields(TQCConfig)]
    for name in values:
        if name not in known_names:
            raise InputError(f"{source} has an unknown setting {name!r}. {format_setting_hint(name, known_names)}")
    try:
        return convert_field_types(TQCConfig(**values))
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply.") from error


def read_overrides(path: str | Path) -> dict[str, Any]:
    """Read the settings that a file sets explicitly. ``seeds`` and ``sweep`` are returned unvalidated.

    That is all of them, except in a run's own config.toml: there, the values that its preset filled in are omitted.
    """
    table, manifest_path = read_table(path), Path(path).expanduser().with_name("run.json")
    group_settings = {name: table.pop(name) for name in ("seeds", "sweep") if name in table}
    config = parse_config(table, path)
    if Path(path).name == "config.toml" and manifest_path.is_file():
        with suppress(OSError, ValueError, AttributeError):  # Without a readable manifest, every value is explicit.
            if (explicit_keys := json.loads(manifest_path.read_bytes()).get("explicit_keys")) is None:
                # A run of format 1 or 2 must not receive what the presets have gained since.
                table, explicit_keys = FORMAT_2_VALUES | table, [*FORMAT_2_VALUES, "auto_drop"]
            config = clear_preset_values(parse_config(table, path), explicit_keys)
    return {name: value for name in table if (value := getattr(config, name)) is not None} | group_settings


def get_explicit_keys(config: TQCConfig) -> list[str]:
    """Return the preset-controlled fields that the unresolved `config` sets itself."""
    return sorted(name for name in get_preset_values(config) if getattr(config, name) is not None)


def clear_preset_values(config: TQCConfig, explicit_keys: Collection[str] = ()) -> TQCConfig:
    """Undo `TQCConfig.resolved`: reset to None what the preset filled in, except for `explicit_keys`."""
    preset = get_preset_values(config)
    filled_keys = [name for name in preset if getattr(config, name) == preset[name] and name not in explicit_keys]
    return replace(config, **dict.fromkeys(filled_keys))  # type: ignore[arg-type]

"""Validates the logger settings, and keeps credentials out of files and messages."""

import os
import re
from typing import Any

from tqc_torchrl.errors import InputError

_SQLITE_PREFIX = "sqlite:///"
_MLFLOW_URI_VARIABLE = "MLFLOW_TRACKING_URI"
# A password may contain any character, so this extends to the last "@". Local paths start with a third slash.
_USER_INFO = re.compile(r"(?<=://)(?!/).*@")
_SECRET_PARAMETER = re.compile(r"(?i)[?&;][\w.-]*(pass|pwd|token|secret|key|sig|auth|odbc_connect)[\w.-]*=[^\s&]*")


def validate_tracking_settings(config: Any) -> None:
    """No message repeats `mlflow`, which may contain a password."""
    if config.wandb is not None and not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", config.wandb):
        raise InputError("wandb must be PROJECT or ENTITY/PROJECT, with 1 to 128 characters and none of \\#?%:")
    if (uri := config.mlflow) is not None:
        if remove_credentials(uri) != uri:
            raise InputError(
                "mlflow must not contain credentials, because it is saved in config.toml. "
                f"Put the URI in {_MLFLOW_URI_VARIABLE}, and set mlflow to auto."
            )
        if not re.fullmatch(r"auto|databricks|[a-z][\w+-]*://.+", uri):
            raise InputError("mlflow must be auto, or a URI such as sqlite:///mlflow.db or http://localhost:5000.")
    keys = config.log_info_keys
    if len(set(keys)) < len(keys) or not all(key.isprintable() and key.strip() for key in keys):
        raise InputError(f"log_info_keys must be distinct, printable and not empty; got {list(keys)}.")


def resolve_mlflow_uri(uri: str) -> str:
    if uri == "auto" and not (uri := os.environ.get(_MLFLOW_URI_VARIABLE, "")):
        raise InputError(f"mlflow is auto, but {_MLFLOW_URI_VARIABLE} is not set.")
    return uri


def get_sqlite_path(uri: str) -> str | None:
    return uri.removeprefix(_SQLITE_PREFIX).partition("?")[0] if uri.startswith(_SQLITE_PREFIX) else None


def make_sqlite_uri_absolute(uri: str | None) -> str | None:
    """A run that is resumed from another working directory must find the same database."""
    if uri is None or not (path := get_sqlite_path(uri)):
        return uri
    return _SQLITE_PREFIX + os.path.abspath(os.path.expanduser(path)) + uri[len(_SQLITE_PREFIX + path) :]


def remove_credentials(text: str) -> str:
    """Remove the user name, password and secret query parameters of the URIs in `text`."""
    return _SECRET_PARAMETER.sub("", _USER_INFO.sub("", text))

"""Reads the zip file of `model.save()` as data.

Its member ``data`` is JSON. An attribute that JSON cannot hold is an object with a base64 pickle under
``:serialized:``, with the attribute's own members as JSON or as strings. Such a pickle is never loaded: `pickletools`
lists the literals in it, without importing or calling anything.
"""

import base64
import io
import json
import os
import pickle
import pickletools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torch import Tensor

from tqc_torchrl.errors import InputError
from tqc_torchrl.persistence.safe_loading import load_data

_PICKLE_KEY = ":serialized:"
_LITERAL_TYPES = ("int", "float", "str", "bytes", "bytearray")
_NUMPY_PLACEHOLDER = b"b"  # Precedes an array's data in pickles of protocol 4.
_SCALAR_DTYPES = {f"<class 'numpy.{name}'>": name for name in ("float32", "float64", "int32", "int64")}
_VARIABLE_FILES = ("pytorch_variables.pth", "tensors.pth")  # The latter is the name before sb3 0.9.
_TQC_POLICY_MODULE = "sb3_contrib.tqc.policies"


@dataclass(frozen=True)
class SavedModel:
    """`attributes` are those of the `TQC` object, `weights` its policy's state dict, and `variables` hold alpha."""

    path: Path
    attributes: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor | None]

    def get_value(self, name: str, default: Any = None) -> Any:
        """Return the attribute `name`, or `default` if it is None or missing. NumPy scalars become Python numbers."""
        value: Any = self.attributes.get(name)
        if is_pickled(value) and (dtype := _SCALAR_DTYPES.get(value[":type:"])):
            return np.frombuffer(list_buffers(value)[0], dtype).item()
        return default if value is None else value


def read_model(path: str | Path) -> SavedModel:
    """Raise `InputError` unless `path` is an sb3-contrib TQC model. As in sb3, the suffix .zip is optional."""
    path = Path(path).expanduser()
    if not os.path.isfile(path) and os.path.isfile(f"{path}.zip"):
        path = Path(f"{path}.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            # An archive that was extracted and compressed again has its members in a directory.
            members = {PurePosixPath(name).name: name for name in archive.namelist()}
            if not {"data", "policy.pth"} <= members.keys():
                raise InputError(f"{path} is damaged, or is no sb3 model: it needs the members data and policy.pth.")
            attributes = json.loads(archive.read(members["data"]))
            _validate_policy_class(attributes["policy_class"], path)
            names = [name for name in ("policy.pth", *_VARIABLE_FILES) if name in members]
            weights, variables, *_ = (load_data(io.BytesIO(archive.read(members[name]))) for name in names)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"The weights in {path} are damaged, or hold objects other than tensors.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not the .zip file of sb3's model.save().") from error
    return SavedModel(path, attributes, weights, variables)


def is_pickled(value: Any) -> bool:
    return isinstance(value, dict) and _PICKLE_KEY in value


def get_members(value: dict[str, Any]) -> dict[str, Any]:
    """Return the members that sb3 wrote with a pickle, or a plain dict's own."""
    return {name: member for name, member in value.items() if name not in (":type:", _PICKLE_KEY)}


def list_literals(value: dict[str, Any]) -> list[Any]:
    """Return the numbers, strings and bytes of a pickled attribute in order. A repeated string may be listed once."""
    return [
        argument
        for opcode, argument, _ in pickletools.genops(base64.b64decode(value[_PICKLE_KEY]))
        if argument is not None and any(item.name in _LITERAL_TYPES for item in opcode.stack_after)
    ]


def list_buffers(value: dict[str, Any]) -> list[bytes]:
    """Return the data of each NumPy array in a pickled attribute."""
    buffers = [bytes(literal) for literal in list_literals(value) if isinstance(literal, bytes | bytearray)]
    return [buffer for buffer in buffers if buffer != _NUMPY_PLACEHOLDER]


def get_class_name(value: dict[str, Any]) -> str:
    """Return the qualified name of a pickled class."""
    strings = [literal for literal in list_literals(value) if isinstance(literal, str)]
    if strings[0].startswith("cloudpickle"):  # Pickled by value: its factory and its metaclass precede its name.
        return f"{value.get('__module__')}.{strings[4]}"
    return ".".join(strings[:2])


def _validate_policy_class(policy_class: dict[str, Any], path: Path) -> None:
    if (name := get_class_name(policy_class)).rpartition(".")[0] != _TQC_POLICY_MODULE:
        raise InputError(f"{path} has the policy class {name}. Only those of {_TQC_POLICY_MODULE} can be imported.")

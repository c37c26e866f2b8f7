"""The import rule for the modules that a flag or a config names."""

import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tqc_torchrl.errors import InputError, TQCError, summarize_error

_TRUST_HINT = "If you trust it, move it out of that directory, or name the env with --env."


class ImportScope:
    """Imports named modules, from `sys.path` or else from the working directory at the time of construction.

    `untrusted_directory` is the run directory from which the names were read, if any. No file in it is imported,
    except on behalf of `trusted_modules`, which the user has named. The scope can be pickled for workers.
    """

    def __init__(self, untrusted_directory: str | Path | None = None, trusted_modules: Sequence[str] = ()) -> None:
        self._working_directory = Path.cwd()
        self._untrusted_directory = None if untrusted_directory is None else Path(untrusted_directory).resolve()
        self._trusted_modules = tuple(trusted_modules)

    def is_trusted(self, module_name: str) -> bool:
        return self._untrusted_directory is None or module_name in self._trusted_modules

    @contextmanager
    def import_module(self, module_name: str, action: str) -> Iterator[ModuleType | None]:
        """Yield the module, or None if `module_name` is empty. The rule holds until the block ends.

        Any failure, in the block too, becomes an `InputError` that begins with "Cannot `action`".
        """
        is_trusted, components = self.is_trusted(module_name), module_name.split(".")
        # Importing these can run a program, and none of them defines an env.
        if not is_trusted and (components[0] in sys.stdlib_module_names or "__main__" in components[1:]):
            raise InputError(f"Cannot {action}: a stored config may not import {module_name!r}.")
        finder = _ScopedFinder(
            components[0], self._working_directory, None if is_trusted else self._untrusted_directory
        )
        sys.meta_path.insert(0, finder)
        try:
            yield importlib.import_module(module_name) if module_name else None
        except TQCError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"Cannot {action}: {finder.refusal or summarize_error(error)}") from error
        finally:
            sys.meta_path.remove(finder)


def import_object(reference: str) -> Any:
    """Return the object that the user names as ``module:attribute``."""
    module_name, _, attribute = reference.partition(":")
    if not module_name or not attribute:
        raise InputError(f"Expected module:attribute; got {reference!r}.")
    with ImportScope().import_module(module_name, f"import {reference!r}") as module:
        return get_attribute(module, attribute)


def get_attribute(module: ModuleType | None, dotted_name: str) -> Any:
    return reduce(getattr, dotted_name.split("."), module)


def is_user_file(filename: str | None) -> bool:
    """Return whether `filename` is a file outside the standard library and the installed packages."""
    if filename is None or not os.path.isfile(filename):
        return False
    path = Path(filename).absolute()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not is_installed and not _is_inside(filename, Path(sysconfig.get_path("stdlib")).resolve())


class _ScopedFinder:
    """A `sys.meta_path` entry. Changing `sys.path` instead would expose the directory to every library's imports."""

    def __init__(self, package: str, working_directory: Path, untrusted_directory: Path | None) -> None:
        self._package, self._working_directory = package, working_directory
        self._untrusted_directory = untrusted_directory
        self.refusal = ""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None and path is None and (name == self._package or self._is_imported_by_user()):
            spec = PathFinder.find_spec(name, [str(self._working_directory)])
        has_file = spec is not None and spec.has_location
        if has_file and self._untrusted_directory and _is_inside(spec.origin, self._untrusted_directory):  # type: ignore[union-attr, arg-type]
            self.refusal = f"the module {name!r} is inside the run directory, so it is not imported. {_TRUST_HINT}"
            raise ModuleNotFoundError(self.refusal, name=name)
        return spec

    def _is_imported_by_user(self) -> bool:
        """Return whether the user's own module requested this import, or Gymnasium did for an `entry_point`."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib")):
            frame = frame.f_back
        importer = frame.f_globals if frame else {}
        if importer.get("__name__") == "gymnasium.envs.registration":
            return True
        filename = importer.get("__file__")
        return is_user_file(filename) and _is_inside(str(filename), self._working_directory)


def _is_inside(filename: str, directory: Path) -> bool:
    """Follow symbolic links both into and out of the resolved `directory`."""
    path = Path(filename).absolute()
    return any(ancestor.resolve().is_relative_to(directory) for ancestor in (path, *path.parents))

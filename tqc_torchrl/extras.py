"""Optional dependencies."""

from importlib.util import find_spec

from tqc_torchrl.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    """Raise `InputError` with the install command unless all of `modules` can be imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(f'This needs {" and ".join(missing)}. In the clone, run: pip install ".[{extra}]"')

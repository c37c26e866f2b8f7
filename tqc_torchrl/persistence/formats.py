"""The format version and file names that run directories, checkpoints and policy files share."""

from pathlib import Path

from tqc_torchrl.errors import InputError

FORMAT_VERSION = 3
LAST_POLICY, BEST_POLICY = "policy.npz", "best_policy.npz"


def validate_format_version(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged: format_version is {version!r}.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this tqc_torchrl reads up to version {FORMAT_VERSION}. "
            "Upgrade tqc_torchrl."
        )

"""Describes the software and the device of a run, for ``run.json``."""

import platform
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

_DISTRIBUTIONS = ("tqc-torchrl", "torch", "torchrl", "tensordict", "gymnasium", "mujoco", "numpy")
# The distribution of each module that defines envs. It is recorded only if the process has imported the module.
_ENV_DISTRIBUTIONS = {
    **{name: name for name in ("dm_control", "shimmy", "gymnasium_robotics", "mjlab", "isaaclab", "mani_skill", "jax")},
    "mujoco_playground": "playground",
    "mujoco_warp": "mujoco-warp",
}


def describe_runtime(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in (*_DISTRIBUTIONS, *(name for module, name in _ENV_DISTRIBUTIONS.items() if module in sys.modules)):
        with suppress(metadata.PackageNotFoundError):  # It is on the import path without being installed.
            versions[name] = metadata.version(name)
    device_name: str | None = platform.machine()
    if device.type == "cuda":  # An agent of a batched sweep must not initialize CUDA.
        device_name = torch.cuda.get_device_name(device) if torch.cuda.is_initialized() else None
    return {"versions": versions, "device": str(device), "device_name": device_name}

"""The policy file: an ``.npz`` archive of weights with a JSON header. Loading it executes no code from the file."""

import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from tqc_torchrl.errors import InputError
from tqc_torchrl.files import write_atomically
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.actor import Actor, make_actor
from tqc_torchrl.modules.encoder import ObservationEncoder
from tqc_torchrl.modules.recurrent import add_memory
from tqc_torchrl.persistence.formats import BEST_POLICY, LAST_POLICY
from tqc_torchrl.persistence.policy_header import NetworkHeader, PolicyHeader, parse_header
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.runtime import isolate_process_state

_WEIGHT_PREFIX = "weights/"
# The members of `NetworkHeader` that the weights' shapes do not reveal, and the settings that control them.
_ARCHITECTURE_SETTINGS = {
    "norm": "actor_norm",
    "activation": "activation",
    "normalize": "normalize_observations",
    "damp_rare": "damp_rare_observations",
    "recurrent_size": "recurrent_size",
}


def save_policy(policy: Policy, path: Path) -> None:
    network = _describe_actor(policy.actor)
    header = PolicyHeader(policy.fields, policy.action_layout, policy.frame_stack, network, policy.metadata)
    state = policy.actor.state_dict().items()
    weights = {_WEIGHT_PREFIX + name: value.cpu().numpy() for name, value in state if isinstance(value, Tensor)}
    with write_atomically(path) as file:
        np.savez(file, header=np.array(header.to_json()), allow_pickle=False, **weights)


def load_policy(
    run: str | Path,
    *,
    best: bool = False,
    actor: TensorDictModuleBase | None = None,
    backbone: Callable[..., nn.Module] | None = None,
) -> Policy:
    """Load the last or the `best` policy of a run directory, or a policy file.

    Pass the custom `actor` or `backbone` with which the run was trained, if any. The weights are loaded into `actor`.

    >>> load_policy("runs/hopper").act(observation)  # doctest: +SKIP
    """
    path = _get_policy_path(run, best)
    header, weights = _read_policy_file(path)
    if actor is None:
        with isolate_process_state():
            actor = _build_actor(header, backbone, path).requires_grad_(False)
    _load_weights(actor, weights, path)
    return Policy(actor, header.fields, header.action_layout, header.frame_stack, header.metadata).eval()


def load_initial_policy(run: str | Path, actor: TensorDictModuleBase, box: ActionBox) -> dict[str, Any]:
    """Load a saved policy's weights into `actor`, which will train on the action bounds `box`. Returns the metadata."""
    path = _get_policy_path(run, best=False)
    header, weights = _read_policy_file(path)
    bounds = {"box.low": box.low.cpu(), "box.high": box.high.cpu()}
    if not all(torch.equal(weights.get(name, bound), bound) for name, bound in bounds.items()):
        raise InputError(f"The policy in {path} was trained for other action bounds than this env's.")
    if (saved := header.network) and (current := _describe_actor(actor)):
        names = [name for name in _ARCHITECTURE_SETTINGS if getattr(saved, name) != getattr(current, name)]
        if names and (saved.normalize or names != ["damp_rare"]):  # damp_rare only modifies the normalization.
            settings = " and ".join(f"{_ARCHITECTURE_SETTINGS[name]} {getattr(saved, name)}" for name in names)
            raise InputError(f"The policy in {path} has {settings}. Use those, or the preset that it was trained with.")
        if saved.custom_backbone != current.custom_backbone:
            raise InputError(
                f"The policy in {path} was trained {'with' if saved.custom_backbone else 'without'} backbone=."
            )
    _load_weights(actor, weights, path)
    return header.metadata


def read_policy_header(path: Path) -> PolicyHeader:
    return _read_policy_file(path)[0]


def read_policy_metadata(path: Path) -> dict[str, Any]:
    return read_policy_header(path).metadata


def _describe_actor(actor: nn.Module) -> NetworkHeader | None:
    """Return None for a custom actor, which `make_actor` cannot rebuild."""
    architecture = actor.get_architecture() if isinstance(actor, Actor) else None
    return None if architecture is None else NetworkHeader(**architecture)


def _build_actor(header: PolicyHeader, backbone: Callable[..., nn.Module] | None, path: Path) -> Actor:
    network = header.network
    if network is None or (network.custom_backbone and backbone is None):
        name = "backbone" if network else "actor"
        raise InputError(f"{path} holds weights for a custom {name}: pass it again, as load_policy(run, {name}=...).")
    encoder = ObservationEncoder(header.fields, normalize=network.normalize, damp_rare=network.damp_rare)
    if network.recurrent_size:
        add_memory([encoder], math.prod(network.shape), network.recurrent_size)
    box = spaces.Box(-1, 1, network.shape)  # The actual bounds are loaded with the weights.
    return make_actor(
        encoder,
        box,
        hidden_sizes=network.hidden_sizes,
        residual_blocks=network.residual_blocks,
        norm=network.norm,
        activation=network.activation,
        backbone=backbone,
    )


def _get_policy_path(run: str | Path, best: bool) -> Path:
    path = Path(run).expanduser()
    return path / (BEST_POLICY if best else LAST_POLICY) if path.is_dir() else path


def _read_policy_file(path: Path) -> tuple[PolicyHeader, dict[str, Tensor]]:
    if not path.is_file():
        member = min(path.parent.glob(f"*/{LAST_POLICY}"), default=None)  # As in a group directory.
        hint = f" Name one run, such as {member.parent}." if member else ""
        raise InputError(f"There is no policy at {path}.{hint}")
    try:
        with np.load(path, allow_pickle=False) as file:
            text, names = str(file["header"]), [name for name in file.files if name.startswith(_WEIGHT_PREFIX)]
            weights = {name.removeprefix(_WEIGHT_PREFIX): torch.from_numpy(file[name]) for name in names}
    except (PermissionError, MemoryError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a policy file.") from error
    return parse_header(text, sum(weight.numel() for weight in weights.values()), path), weights


def _load_weights(actor: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    non_tensors = {name: value for name, value in actor.state_dict().items() if not isinstance(value, Tensor)}
    try:
        actor.load_state_dict(weights | non_tensors)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[:2][-1].strip()
        raise InputError(f"The weights in {path} do not fit this actor: {first_mismatch}") from error

"""`load_critics`: the return quantiles of a saved run, for observations in the env's own form."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import nn

from tqc_torchrl.envs.factory import EnvLike
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.recurrent import get_memory
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.policy_file import load_policy
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.rollouts import PAST_ACTIONS
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.specs import Field
from tqc_torchrl.training.saved_run import SavedRun


class TrainedCritics:
    """`loss` holds the networks of a run's last checkpoint."""

    def __init__(self, loss: TQCLoss, fields: Sequence[Field], box: ActionBox) -> None:
        if get_memory(loss.actor_network) is not None:
            raise InputError("load_critics evaluates single observations, so it does not support recurrent runs.")
        if any(field.key == PAST_ACTIONS for field in fields):
            raise InputError("load_critics takes observations alone, so it does not support stack_actions.")
        self.loss, self._fields, self._box = loss.eval(), fields, box
        self._policy = Policy(loss.actor_network, fields, {})

    @torch.no_grad()
    def compute_quantiles(self, observation: Any, action: Any = None) -> np.ndarray:
        """Return ``[num_critics, *batch, num_quantiles]`` atoms of the soft return, in the env's reward units.

        `action` is an array in the env's units; by default, the actor's deterministic action. The batch dimensions
        of `observation` and `action` broadcast. With `frame_stack`, `observation` holds the stacked frames.
        """
        inputs = {field.key: _read_array(field, observation) for field in self._fields}
        if action is None:
            action = self._policy.act_on_fields([inputs[field.key] for field in self._policy.fields])
        action_field = Field(self.loss.tensor_keys.action, ("action",), self._box.shape)
        inputs[action_field.key] = _read_array(action_field, {"action": action})
        shapes = {field.key: field.shape for field in (*self._fields, action_field)}
        batch_shapes = [array.shape[: array.ndim - len(shapes[key])] for key, array in inputs.items()]
        try:
            batch_shape = np.broadcast_shapes(*batch_shapes)
        except ValueError as error:
            raise InputError(f"The batch shapes of observation and action do not broadcast: {batch_shapes}.") from error
        columns = {key: torch.from_numpy(array).expand(batch_shape + shapes[key]) for key, array in inputs.items()}
        atoms = self.loss.quantiles(TensorDict(columns, batch_size=batch_shape).reshape(-1))
        return atoms.reshape(len(atoms), *batch_shape, atoms.shape[-1]).numpy()


def load_critics(
    run: str | Path,
    *,
    env: EnvLike | None = None,
    actor: TensorDictModuleBase | None = None,
    critic: Any = None,
    backbone: Callable[..., nn.Module] | None = None,
    loss: Callable[..., TQCLoss] | None = None,
) -> TrainedCritics:
    """Load the critics of a run's last checkpoint. Pass the custom networks with which it was trained, if any.

    The env is constructed only if the policy file may lack an input of the critics: with `critic_only_keys`, or
    with custom networks.

    >>> load_critics("runs/hopper").compute_quantiles(observation, action).mean()  # doctest: +SKIP
    """
    networks = {"actor": actor, "critic": critic, "backbone": backbone, "loss": loss}
    needs_env = any(value is not None for value in (env, *networks.values()))
    saved_run = SavedRun(run, "load_critics", env, needs_env=needs_env, **networks)
    with isolate_process_state():
        if needs_env or saved_run.has_critic_only_keys:
            with closing(SavedRun(run, "load_critics", env).create_env_factory(1)) as factory:
                return TrainedCritics(saved_run.load_loss(factory), factory.fields, factory.box)
        policy = load_policy(saved_run.directory.path)
        spaces: Any = SimpleNamespace(fields=policy.fields, box=policy.actor.box)
        return TrainedCritics(saved_run.load_loss(spaces), spaces.fields, spaces.box)


def _read_array(field: Field, container: Any) -> np.ndarray:
    try:
        array = np.asarray(field.read(container)).astype(field.dtype, order="C")
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {field.name!r} as an array: {error!r}.") from error
    if array.shape[array.ndim - len(field.shape) :] != field.shape:
        raise InputError(f"{field.name!r} must have shape {field.shape}, or be a batch of those; got {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{field.name!r} contains a NaN or an infinity.")
    return array

"""Rebuilds a saved run's env factory and loss, so that the analysis package needs no config. It writes no file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.envs.factory import EnvFactory, EnvLike, is_env_instance
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.checkpoints import load_checkpoint
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.rollouts import PAST_ACTIONS
from tqc_torchrl.training.collector_builder import build_env_factory
from tqc_torchrl.training.network_builder import build_loss


class SavedRun:
    """`env` and `networks` (arguments of `build_loss`) are the caller's custom components, or None.

    If the run was trained with one that is None here, the error tells the user to pass it to `function_name`.
    """

    def __init__(
        self, path: str | Path, function_name: str, env: EnvLike | None, *, needs_env: bool = True, **networks: Any
    ) -> None:
        self.directory, self._env, self._networks = RunDirectory(path), env, networks
        components = {"env": env, **networks} if needs_env else networks
        config = self.directory.read_single_config(function_name, **components)
        self._config = resolve_config(config)
        self.has_critic_only_keys = bool(self._config.network.critic_only_keys)
        self.target_bias = self._config.learner.target_bias if self._config.learner.auto_drop else None
        self.n_step, self.env_kwargs = (
            self._config.replay.n_step,
            {} if is_env_instance(env) else self._config.env.env_kwargs,
        )
        self.target_rate = self._config.learner.target_rate
        self.has_pretrained_critics = bool(config.init_from) or "imported_from" in self.directory.read_manifest()
        self.checkpoint_frames = 0  # Set by `load_loss`.

    def create_env_factory(self, max_env_count: int = 16, /, **extra_env_kwargs: Any) -> EnvFactory:
        """A batched simulator gets at most `max_env_count` envs, on a device that this machine has."""
        config = self._config.env
        config = replace(
            config,
            env_kwargs=self.env_kwargs | extra_env_kwargs,
            simulator_env_count=config.simulator_env_count and min(config.simulator_env_count, max_env_count),
            device="cpu" if config.device == "cpu" else "auto",
        )
        return build_env_factory(config, self._env, self.directory.get_untrusted_directory())

    def load_loss(self, env_factory: EnvFactory) -> TQCLoss:
        """Return the loss of the latest intact checkpoint."""
        if (checkpoint := load_checkpoint(self.directory.checkpoints)) is None:
            raise InputError(f"{self.directory.path} has no checkpoint, and only a checkpoint contains the critics.")
        loss = build_loss(self._config.network, env_factory, **self._networks)
        load_loss_state(loss, checkpoint["loss"], self.directory.path)
        self.checkpoint_frames = checkpoint["frames"]
        if checkpoint["drop_tuner"]:
            loss.top_quantiles_to_drop_per_net = checkpoint["drop_tuner"]["drop"]
        return loss


def build_policy_env_factory(
    policy: Policy, env: EnvLike | None, env_kwargs: dict[str, Any], max_env_count: int
) -> EnvFactory:
    """Build `env` with the frame stacking and the observation keys that `policy` expects."""
    keys = tuple(field.name for field in policy.fields if field.path and field.key != PAST_ACTIONS)
    config = resolve_config(
        TQCConfig(frame_stack=policy.frame_stack, stack_actions=policy.stack_actions, observation_keys=keys)
    ).env
    return build_env_factory(replace(config, env_kwargs=env_kwargs, simulator_env_count=max_env_count), env, None)


def load_loss_state(loss: TQCLoss, state: dict[str, Any], run_path: Path) -> None:
    """Raise `InputError` if `state` has other shapes than `loss`, or would replace the env's action bounds."""
    env_bounds = _get_action_bounds(loss)
    try:
        loss.load_state_dict(state)
    except RuntimeError as error:
        mismatch = " ".join(str(error).split())[:300]
        raise InputError(
            f"The checkpoint in {run_path} does not fit this env and these networks: {mismatch}"
        ) from error
    if not torch.allclose(saved_bounds := _get_action_bounds(loss), env_bounds):
        raise InputError(
            f"The checkpoint in {run_path} has the action bounds {saved_bounds.tolist()}, "
            f"but this env has {env_bounds.tolist()}."
        )


def _get_action_bounds(loss: TQCLoss) -> torch.Tensor:
    """Return ``[low, high]``, or an empty tensor for a custom actor, which declares no bounds."""
    box = getattr(loss.actor_network, "box", None)
    return torch.stack([box.low, box.high]) if isinstance(box, ActionBox) else torch.empty(0)

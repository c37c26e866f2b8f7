"""The settings that a run takes from its `init_from` run. This module imports no torch."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.persistence.run_directory import RunDirectory

# These determine the shapes or the meaning of the saved weights, so a different value is refused.
ARCHITECTURE_SETTINGS = (
    *("preset", "num_critics", "num_quantiles", "critic_hidden", "actor_hidden", "activation"),
    *("critic_blocks", "actor_blocks", "critic_input_norm"),
    *("critic_norm", "actor_norm", "normalize_observations", "damp_rare_observations", "normalize_rewards"),
    *("frame_stack", "stack_actions", "observation_keys", "critic_only_keys", "gamma", "recurrent", "recurrent_size"),
)
# Each group is inherited unless the new run sets one of its members.
_LOSS_SETTINGS = (
    ("drop_per_critic", "auto_drop", "target_bias"),
    ("huber_threshold",),
    ("project_weights",),
    ("target_entropy", "entropy_per_dimension"),
)
_ENV_SETTINGS = ("env", "wrappers", "max_episode_steps", "action_bounds")


def inherit_settings(config: TQCConfig, explicit_names: Collection[str] = ()) -> TQCConfig:
    """Complete the unresolved `config`. A field at its default is unset, unless it is in `explicit_names`."""
    if not config.init_from:
        return config
    source, default = RunDirectory(config.init_from).read_single_config("make_trainer").resolved(), TQCConfig()
    names = [*ARCHITECTURE_SETTINGS, *["n_step"] * config.init_replay]
    for name in names:
        value, expected = getattr(config, name), getattr(source, name)
        is_set = value is not None and (name in explicit_names or value != getattr(default, name))
        if is_set and value != expected:
            raise InputError(f"{name} is {value}, but init_from {config.init_from} has {expected}. Omit {name}.")
    for group in _LOSS_SETTINGS:
        if all(getattr(config, name) is None for name in group):
            names += group
    return replace(config, **{name: getattr(source, name) for name in names})


def inherit_env_settings(config: TQCConfig, explicit_names: Collection[str]) -> TQCConfig:
    """Take the env from the `init_from` run. Its modules must be imported with that run's directory untrusted."""
    assert config.init_from is not None
    directory = RunDirectory(config.init_from)
    if "env" in directory.read_manifest()["custom_components"]:
        raise InputError(f"{directory.path} was trained on an env object. Name the new env with --env.")
    source = directory.read_config()
    values: dict[str, Any] = {name: getattr(source, name) for name in _ENV_SETTINGS if name not in explicit_names}
    return replace(config, **values, env_kwargs=source.env_kwargs | config.env_kwargs)

"""Fills in the settings that depend on the env, which is known only once it has been constructed."""

from dataclasses import replace
from typing import Any

import torch

from tqc_torchrl.config.presets import INTERVAL_STEPS, get_preset_values
from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError

# The names of Isaac Lab, mjlab and Playground for observation groups that a deployed policy does not have.
_PRIVILEGED_PREFIXES = ("critic", "privileged", "teacher")
# Sustained random torques overturn a legged robot, which may then learn to move on its back.
_MAX_CORRELATED_WARM_UP_ACTIONS = 2


def adapt_config(config: TQCConfig, factory: EnvFactory, rank_count: int, has_custom_actor: bool) -> TQCConfig:
    """Return the unresolved `config` with defaults for the env of `factory`, of which each rank has its own."""
    defaults: dict[str, Any] = {}
    uses_step_rates = config.preset == "parallel" or config.updates_per_step is not None
    if factory.is_simulator or (factory.env_count > 1 and uses_step_rates):
        env_count = factory.env_count * rank_count
        if config.num_envs not in (None, 1, env_count):
            raise InputError(
                f"num_envs is {config.num_envs}, but {factory.name} is a batch of {env_count}. Omit num_envs, or "
                "give the env's constructor a num_envs parameter."
            )
        config = replace(config, num_envs=env_count)
    elif factory.is_instance:
        defaults["num_envs"] = 1
    if factory.is_simulator:
        preset = get_preset_values(config)
        for name in ("random_frames", "eval_every"):
            defaults[name] = max(preset[name], INTERVAL_STEPS[name] * env_count)
        groups = dict.fromkeys(str(field.path[0]) if field.path else "" for field in factory.fields)
        privileged_groups = tuple(name for name in groups if name.startswith(_PRIVILEGED_PREFIXES))
        if len(privileged_groups) < len(groups) and not has_custom_actor:
            defaults["critic_only_keys"] = privileged_groups
    if config.device == "cpu" or not torch.cuda.is_available():
        defaults["mixed_precision"] = False  # Most CPUs emulate bfloat16, which is slower than float32.
    if config.recurrent != "none" or any(field.is_image for field in factory.fields):
        # The critics train this encoder. With input normalization, its features stay too small for the actor.
        defaults["critic_input_norm"] = False
    if factory.box.size > _MAX_CORRELATED_WARM_UP_ACTIONS:
        defaults["warm_up_correlation"] = 0.0
    if has_custom_actor:
        defaults["noise_scales"] = (1.0, 1.0)
    return replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) is None})

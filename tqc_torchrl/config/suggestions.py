"""Suggestions for unknown setting names: misspellings, and the names that other libraries use."""

import difflib
from collections.abc import Collection

# The arguments of sb3-contrib's TQC, and the flags of the RL Zoo and CleanRL.
_FOREIGN_NAMES = {
    "target_rate": ("tau", "polyak", "target_update_interval"),
    "learning_rate": ("lr", "q_lr"),
    "actor_learning_rate": ("policy_lr", "actor_lr"),
    "schedule": ("lr_schedule",),
    "frames": ("total_timesteps", "timesteps", "n_timesteps", "steps", "n"),
    "random_frames": ("learning_starts",),
    "frames_per_batch": ("train_freq",),
    "updates_per_frame": ("gradient_steps", "utd"),
    "drop_per_critic": ("top_quantiles_to_drop_per_net", "top_quantiles_to_drop"),
    "num_critics": ("n_critics", "n_nets"),
    "num_quantiles": ("n_quantiles",),
    "critic_hidden": ("net_arch", "policy_kwargs"),
    "activation": ("activation_fn",),
    "initial_alpha": ("ent_coef", "alpha"),
    "n_step": ("n_steps",),
    "noise_correlation": ("use_sde", "sde_sample_freq", "action_noise"),
    "hindsight": ("her", "replay_buffer_class"),
    "normalize_observations": ("normalize", "vec_normalize", "norm_obs"),
    "normalize_rewards": ("norm_reward",),
    "num_envs": ("n_envs",),
    "env": ("env_id",),
    "wrappers": ("env_wrapper",),
    "tensorboard": ("tensorboard_log", "tb"),
    "eval_every": ("eval_freq",),
    "eval_episodes": ("n_eval_episodes",),
    "episodes": ("n_eval_episodes", "n_episodes"),
    "checkpoint_minutes": ("save_freq",),
    "out": ("log_folder",),
    "init_from": ("trained_agent",),
    "threads": ("num_threads",),
    "gamma": ("discount",),
    "quiet": ("verbose",),
}


def suggest_name(name: str, known_names: Collection[str]) -> str | None:
    """Return the element of `known_names` that the unknown `name` most probably means."""
    name = name.lower()
    matches = [known for known in known_names if name in _FOREIGN_NAMES.get(known, ())]
    return next(iter(matches or difflib.get_close_matches(name, known_names, n=1)), None)


def format_setting_hint(name: str, known_names: Collection[str]) -> str:
    """Return the sentence that follows an error about the unknown setting `name`."""
    match = suggest_name(name, known_names)
    return f"Did you mean {match!r}?" if match else "See `tqc train --help`."

"""Preset values for the fields that a `TQCConfig` leaves at None."""

from typing import Any

from tqc_torchrl import defaults

# Runs of formats 1 and 2 did not record these settings, and behaved as with these values.
FORMAT_2_VALUES: dict[str, Any] = {
    "critic_blocks": 0,
    "actor_blocks": 0,
    "critic_input_norm": False,
    "recency_bias": 0.0,
    "warm_up_correlation": 0.0,
    "target_bias": 0.0,
    "drop_rate": 0.25,
    "random_goal_fraction": 0.0,
}
_PAPER: dict[str, Any] = FORMAT_2_VALUES | {
    "auto_drop": False,
    "random_goal_fraction": 0.5,
    "num_critics": defaults.NUM_CRITICS,
    "critic_hidden": defaults.CRITIC_HIDDEN,
    "critic_norm": "none",
    "actor_norm": "none",
    "project_weights": False,
    "normalize_observations": False,
    "damp_rare_observations": False,
    "normalize_rewards": False,
    "learning_rate": defaults.LEARNING_RATE,
    "schedule": "constant",
    "batch_size": defaults.BATCH_SIZE,
    "target_rate": defaults.TARGET_RATE,
    "huber_threshold": defaults.HUBER_THRESHOLD,
    "initial_alpha": defaults.INITIAL_ALPHA,
    "entropy_per_dimension": -1.0,
    "policy_delay": 1,
    "random_frames": defaults.BATCH_SIZE,
    "average_policy": False,
    "frames": 100_000,
    "critic_only_keys": (),
    "actor_hidden": defaults.ACTOR_HIDDEN,
    "updates_per_frame": 1.0,
    "noise_scales": (1.0, 1.0),
    "frames_per_batch": 50,
    "num_envs": 1,
    "buffer_size": defaults.BUFFER_SIZE,
    "n_step": 1,
    "eval_every": 10_000,
    "mixed_precision": False,
}
_SMALL = _PAPER | {"num_critics": 2, "critic_hidden": (256, 256), "random_frames": 5_000}
_NORMALIZED = _SMALL | {
    "drop_per_critic": 3,
    "critic_norm": "batch",
    "actor_norm": "layer",
    "project_weights": True,
    "normalize_observations": True,
    "damp_rare_observations": True,
    "normalize_rewards": True,
    "learning_rate": 1e-3,
    "schedule": "cosine",
    "batch_size": 128,
    "target_rate": 0.05,
    "huber_threshold": 0.05,
    "initial_alpha": 0.01,
    "entropy_per_dimension": -0.5,
    "policy_delay": 2,
    "average_policy": True,
}
_FAST = _NORMALIZED | {
    "critic_norm": "floored_batch",  # In the batches of `parallel`, a single row has little effect on the variance.
    "auto_drop": True,
    "target_bias": -0.15,
    "drop_rate": 1.0,
    "critic_input_norm": True,
    "recency_bias": 1.0,
    "warm_up_correlation": 0.9,
}
_LARGE = _FAST | {
    "critic_hidden": (256,),
    "critic_blocks": 2,
    "actor_hidden": (128,),
    "actor_blocks": 2,
    "batch_size": 512,
    "updates_per_frame": 2.0,
    "learning_rate": 5e-4,
    "target_rate": 0.02,
}
_PARALLEL = {name: value for name, value in _NORMALIZED.items() if name != "updates_per_frame"} | {
    "frames": 20_000_000,
    "num_envs": 1_024,
    "critic_hidden": (512, 256, 128),
    "actor_hidden": (512, 256, 128),
    "batch_size": 4_096,
    "updates_per_step": 4.0,
    "noise_scales": (0.5, 1.5),
    "buffer_size": 4_194_304,
    "mixed_precision": True,
}
PRESETS = {"fast": _FAST, "large": _LARGE, "small": _SMALL, "paper": _PAPER, "parallel": _PARALLEL}
# The parallel preset gives these in steps of all envs together, and multiplies them by num_envs.
INTERVAL_STEPS = {"frames_per_batch": 4, "random_frames": 10, "eval_every": 250}

_MAX_PRETRAINED_WARM_UP_FRAMES = 1_000
# With more envs, the tuner's window holds too few steps of each episode to measure a return.
_MAX_AUTO_DROP_ENVS = 64
_PAPER_DROP_PER_TASK = {"Hopper": 5, "HalfCheetah": 0}


def get_preset_values(config: Any) -> dict[str, Any]:
    """Return the values of `config.preset`, without those that other settings of `config` replace."""
    task = config.env.rpartition(":")[2].partition("-")[0]
    values = {"drop_per_critic": _PAPER_DROP_PER_TASK.get(task, defaults.DROP_PER_CRITIC)} | PRESETS[config.preset]
    if config.preset == "parallel":
        values |= {name: steps * (config.num_envs or values["num_envs"]) for name, steps in INTERVAL_STEPS.items()}
    if config.updates_per_step is not None:
        values.pop("updates_per_frame", None)
    if config.updates_per_frame is not None:
        values.pop("updates_per_step", None)
    if values["auto_drop"]:
        values["auto_drop"] = _allows_auto_drop(config)
        if values["auto_drop"] if config.auto_drop is None else config.auto_drop:
            values["drop_per_critic"] = 0  # Truncation would discard the first, rare successes of a sparse task.
    if config.auto_drop:
        values["noise_scales"] = _PAPER["noise_scales"]
    if config.prioritized:
        values["recency_bias"] = _PAPER["recency_bias"]
    if (config.init_from or config.pretrain_updates) and config.preset != "parallel":
        values["random_frames"] = min(values["random_frames"], _MAX_PRETRAINED_WARM_UP_FRAMES)
    if config.init_policy or config.init_from:
        del values["initial_alpha"]
    return values


def _allows_auto_drop(config: Any) -> bool:
    """Return whether `config` neither fixes d nor uses a feature that prevents tuning it."""
    # A resolved config has the initial d of 0.
    is_drop_unset = config.drop_per_critic is None or (bool(config.auto_drop) and config.drop_per_critic == 0)
    acts_on_policy = set(config.noise_scales or ()) <= {1}
    has_few_envs = (config.num_envs or 1) <= _MAX_AUTO_DROP_ENVS
    return is_drop_unset and acts_on_policy and has_few_envs and config.recurrent == "none"

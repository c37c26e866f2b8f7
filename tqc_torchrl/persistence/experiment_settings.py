"""Classifies a saved run's settings by their effect on its results. This module imports no torch."""

import re
from dataclasses import dataclass, fields
from typing import Any

from tqc_torchrl.config.presets import get_preset_values
from tqc_torchrl.config.sections import RuntimeConfig
from tqc_torchrl.persistence.run_directory import RunDirectory

_TASK_NAMES = ("env_kwargs", "max_episode_steps")
# These change a run's speed, length or measurement, but not its expected return at a given frame.
_SECONDARY_NAMES = (
    *("frames", "eval_every", "eval_episodes", "target_return", "device", "threads", "compile", "cuda_graph", "tf32"),
    *("buffer_storage", "collector", "workers", "collector_devices"),
)
_IGNORED_NAMES = {
    *("env", "preset", "out", "worker_timeout", "ray_address", "wandb", "mlflow", "log_info_keys"),
    *(field.name for field in fields(RuntimeConfig)),
}
_PATH_NAMES = ("init_from", "init_policy", "demonstrations")


@dataclass(frozen=True)
class ExperimentSettings:
    """Runs of one task are repetitions of an experiment if their `algorithm` and `learning` settings are equal."""

    env: str
    seed: int
    algorithm: str
    """The preset, or the name of a baseline algorithm."""
    task: dict[str, Any]
    learning: dict[str, Any]
    overrides: dict[str, Any]
    """The entries of `learning` that differ from the preset's values for this task."""
    secondary: dict[str, Any]


def read_experiment_settings(directory: RunDirectory, manifest: dict[str, Any]) -> ExperimentSettings:
    config = directory.read_config()
    preset = get_preset_values(config)
    # A config of an older format lacks the settings that were added later.
    values: dict[str, Any] = {
        name: preset.get(name) if value is None else value for name, value in vars(config).items()
    }
    task = {"max_episode_steps": config.max_episode_steps} | config.env_kwargs
    secondary = {name: values[name] for name in _SECONDARY_NAMES}
    if algorithm := manifest.get("algorithm"):  # The other settings apply only to TQC.
        return ExperimentSettings(config.env, config.seed, str(algorithm), task, {}, {}, secondary)

    # A run's length matters only through its learning rate schedule, which extending the run preserves.
    is_scheduled = values["schedule"] != "constant"
    values["schedule_frames"] = (values["schedule_frames"] or values["frames"]) if is_scheduled else None
    preset["schedule_frames"] = preset["frames"] if is_scheduled else None
    for name in _PATH_NAMES:  # Each seed may start from the same seed of an earlier experiment.
        values[name] = values[name] and re.sub(rf"(seed[-_=]?){config.seed}(?!\d)", r"\1*", values[name])
    values["custom"] = "+".join(manifest["custom_components"]) or None
    excluded = {*_TASK_NAMES, *_SECONDARY_NAMES, *_IGNORED_NAMES}
    learning = {name: value for name, value in values.items() if name not in excluded}
    overrides = {name: value for name, value in learning.items() if value != preset.get(name)}
    return ExperimentSettings(config.env, config.seed, config.preset, task, learning, overrides, secondary)

"""The number of updates and the learning rate, as functions of the frame count."""

import math
from collections.abc import Callable

from tqc_torchrl.config.sections import LearnerConfig

_FINAL_LEARNING_RATE_SCALE = 0.1
_DECAY_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def count_scheduled_updates(config: LearnerConfig, frames: int) -> int:
    """Count from the start of the run, so that neither rollout sizes nor rounding change the update ratio."""
    online_count = math.floor(round((frames - config.random_frames) * config.updates_per_frame, 6))
    return config.pretrain_updates + max(0, online_count)


def compute_learning_rate_scale(config: LearnerConfig, frames: int) -> float:
    remaining = _DECAY_FUNCTIONS[config.schedule](min(1, frames / config.schedule_frames))
    return _FINAL_LEARNING_RATE_SCALE + (1 - _FINAL_LEARNING_RATE_SCALE) * remaining

"""The cases of the speed benchmark, and the contenders that run each."""

from dataclasses import dataclass, replace

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

FRAMES_PER_ROUND = 64  # The peers collect this many frames between rounds of updates: their fastest setting.
RANDOM_FRAMES = 10 * FRAMES_PER_ROUND
ACTOR_HIDDEN = (256, 256)
DROP_PER_CRITIC = 2


@dataclass(frozen=True)
class Case:
    contenders: tuple[str, ...]
    env: str = "HalfCheetah-v5"
    preset: str = "small"
    num_critics: int = 2
    critic_hidden: tuple[int, ...] = (256, 256)
    num_quantiles: int = 25
    batch_size: int = 256
    updates_per_frame: int = 1
    prefilled_rows: int = 0
    n_step: int = 1
    prioritized: bool = False
    hindsight: bool = False

    def make_env(self) -> gymnasium.Env:
        return _ENV_FACTORIES[self.env]() if self.env in _ENV_FACTORIES else gymnasium.make(self.env)


_SMALL = Case(("tqc", "sbx"))
_PAPER = Case(("tqc", "limit"), num_critics=5, critic_hidden=(512,) * 3)
_FAST = Case(("tqc",), preset="fast", batch_size=128)
_FEATURE = Case(("tqc", "sb3"))
SUITES = {
    "main": {
        "small": replace(_SMALL, contenders=("tqc", "sbx", "limit")),
        "batch 64": replace(_SMALL, batch_size=64),
        "paper": _PAPER,
        "fast": _FAST,
    },
    "peers": {
        "small": replace(_SMALL, contenders=("tqc", "torchrl best", "sb3")),
        "2 x 512": replace(_SMALL, critic_hidden=(512,) * 3),
        "paper": replace(_PAPER, contenders=("tqc", "torchrl best", "sb3")),
    },
    "mixed-precision": {
        name: replace(case, contenders=("tqc", "tqc bfloat16"))
        for name, case in (("small", _SMALL), ("paper", _PAPER), ("fast", _FAST))
    },
    "eager": {"small": replace(_SMALL, contenders=("tqc", "sb3 onednn", "torchrl", "tqc loss", "stock critics"))},
    "shapes": {
        "fast, Humanoid": replace(_FAST, env="Humanoid-v5", contenders=("tqc", "env only")),
        "Humanoid": replace(_SMALL, env="Humanoid-v5"),
        "batch 4,096": replace(_SMALL, batch_size=4096),
        "10 critics": Case(("tqc", "torchrl best", "limit"), num_critics=10),  # SBX supports only two critics.
        "100 quantiles": replace(_SMALL, num_quantiles=100),
        "20 updates per frame": replace(_SMALL, updates_per_frame=20),
        "10 million rows": replace(_SMALL, prefilled_rows=10_000_000),
    },
    "features": {
        "Dict": replace(_FEATURE, env="dict"),
        "image": replace(_FEATURE, env="image"),
        "n-step": replace(_FEATURE, n_step=3),
        "prioritized": Case(("tqc",), prioritized=True),  # No peer has prioritized replay.
        "hindsight": replace(_FEATURE, env="gymnasium_robotics:PointMaze_UMaze-v3", hindsight=True),
    },
}
# Cases with the same name differ only in their contenders.
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}


def _make_dict_cheetah() -> gymnasium.Env:
    space = spaces.Dict(position=spaces.Box(-np.inf, np.inf, (8,)), velocity=spaces.Box(-np.inf, np.inf, (9,)))
    env = gymnasium.make("HalfCheetah-v5")
    return TransformObservation(env, lambda state: {"position": state[:8], "velocity": state[8:]}, space)


def _make_image_pendulum() -> gymnasium.Env:
    """A 64 x 64 image of the pendulum's tip, drawn without a renderer, whose cost would dominate the learners'."""

    def draw_image(state: np.ndarray) -> np.ndarray:
        image, (row, column) = np.zeros((64, 64, 3), np.uint8), (29 + 28 * state[:2]).astype(int)
        image[row : row + 6, column : column + 6] = 255, 128 + 15 * state[2], 0
        return image

    return TransformObservation(gymnasium.make("Pendulum-v1"), draw_image, spaces.Box(0, 255, (64, 64, 3), np.uint8))


_ENV_FACTORIES = {"dict": _make_dict_cheetah, "image": _make_image_pendulum}

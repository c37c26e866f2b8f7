"""The runs of each suite of the learning benchmark."""

from itertools import product
from typing import Any, NamedTuple

from tqc_torchrl.config.presets import PRESETS

# The low and the high level of each factor of the screening design. Narrow critics keep a run's cost near `fast`'s.
FACTORS: dict[str, tuple[Any, Any]] = {
    "drop_per_critic": (4, 8),
    "num_critics": (2, 3),
    "critic_hidden": ((128, 128), (128, 128, 128)),
    "critic_blocks": (0, 1),
    "batch_size": (64, 128),
    "updates_per_frame": (1, 2),
    "learning_rate": (4e-4, 1e-3),
    "target_rate": (0.01, 0.05),
    "critic_input_norm": (False, True),
    "n_step": (1, 3),
    "gamma": (0.98, 0.99),
    "noise_correlation": (0, 0.5),
    "recency_bias": (0, 1),
}
# Columns of a 16 x 16 Hadamard matrix. Those with an odd number of bits come first: eight of them have resolution IV.
_COLUMNS = sorted(range(1, 16), key=lambda column: column.bit_count() % 2 == 0)
# Each row has the level, 0 or 1, of every factor, and then the index of its task.
SCREENING_DESIGN = [[(row & column).bit_count() % 2 for column in _COLUMNS[: len(FACTORS) + 1]] for row in range(16)]
_SCREENED = {
    f"screen {index}": {name: levels[level] for (name, levels), level in zip(FACTORS.items(), row[:-1], strict=True)}
    for index, row in enumerate(SCREENING_DESIGN)
}


def _get_small_values(*names: str) -> dict[str, Any]:
    return {name: PRESETS["small"][name] for name in names}


_ABLATED = {
    "no input norm": _get_small_values("critic_input_norm"),
    "uniform replay": _get_small_values("recency_bias"),
    "batch norm": {"critic_norm": "batch"},
    "layer norm": {"critic_norm": "layer"},
    "no projection": _get_small_values("project_weights"),
    # The Huber threshold and alpha are in reward units, so they change together with the reward normalization.
    "no normalization": _get_small_values(
        "normalize_observations", "normalize_rewards", "huber_threshold", "initial_alpha"
    ),
    "paper optimizer": _get_small_values(
        "learning_rate", "schedule", "target_rate", "policy_delay", "entropy_per_dimension"
    ),
}
_TRUNCATED = {f"d {drop}": {"drop_per_critic": drop} for drop in (0, 3, 5, 8)}
# The peers use the `small` preset's values. All other settings are `TQCConfig` arguments; the default preset is `fast`.
PEERS = ("sb3-contrib", "sbx")
SETTINGS = {name: {"preset": name} for name in PRESETS} | _SCREENED | _ABLATED | _TRUNCATED
SETTINGS |= {"hindsight": {"hindsight": True}, "extended": {}}
# An eighth of `large`'s rows per frame, for a CPU. Both rates double, which keeps their sums per frame.
SETTINGS["reduced large"] = {
    "preset": "large",
    "batch_size": 128,
    "updates_per_frame": 1,
    "learning_rate": 2 * PRESETS["large"]["learning_rate"],
    "target_rate": 2 * PRESETS["large"]["target_rate"],
}
# These settings finish a run of this length first, and then extend it.
INITIAL_FRAMES = {"extended": 100_000}


class Run(NamedTuple):
    setting: str
    env: str
    frames: int
    seed: int


def make_grid(settings: list[str], envs: list[str], frames: int, seeds: range) -> list[Run]:
    return [Run(setting, env, frames, seed) for seed, setting, env in product(seeds, settings, envs)]


TASKS = ("Hopper", "HalfCheetah", "Walker2d", "Ant", "Humanoid")
V4_ENVS, V5_ENVS = ([f"{task}-{version}" for task in TASKS] for version in ("v4", "v5"))
PEER_ENVS, SCREENING_ENVS = V5_ENVS[:2], V5_ENVS[3:]
_DM_CONTROL_ENVS = ["dm_control/walker-run-v0", "dm_control/quadruped-walk-v0"]
_FINAL_SEEDS = range(21, 26)
SUITES = {
    "screen": [
        Run(f"screen {index}", SCREENING_ENVS[row[-1]], 50_000, 100 + index)
        for index, row in enumerate(SCREENING_DESIGN)
    ],
    "final": make_grid(["fast"], V5_ENVS, 100_000, _FINAL_SEEDS),
    "final-v4": make_grid(["fast"], V4_ENVS, 100_000, _FINAL_SEEDS),
    "dm-control": make_grid(["fast"], _DM_CONTROL_ENVS, 100_000, _FINAL_SEEDS),
    "long": [Run("fast", "Hopper-v5", 500_000, 21), Run("extended", "Walker2d-v5", 500_000, 21)],
    "sparse": make_grid(["fast"], ["MountainCarContinuous-v0"], 15_000, _FINAL_SEEDS)
    + make_grid(["hindsight"], ["gymnasium_robotics:PointMaze_UMaze-v3"], 30_000, _FINAL_SEEDS),
    "truncation": make_grid(["fast", *_TRUNCATED], [V5_ENVS[0], *SCREENING_ENVS], 100_000, _FINAL_SEEDS[:3]),
    "ablation": make_grid(["fast", *_ABLATED], SCREENING_ENVS, 100_000, _FINAL_SEEDS[:3]),
    "peers": make_grid([*PEERS], PEER_ENVS, 100_000, range(3)),
    "small": make_grid(["small"], PEER_ENVS, 100_000, range(3)),
    "reduced-large": make_grid(["reduced large"], V4_ENVS, 100_000, _FINAL_SEEDS[:3]),
    # These three are for a GPU.
    "large": make_grid(["large"], V4_ENVS, 100_000, _FINAL_SEEDS),
    "large-long": make_grid(["large"], V4_ENVS, 1_000_000, _FINAL_SEEDS),
    "paper": make_grid(["paper"], V5_ENVS, 1_000_000, range(3)),
}

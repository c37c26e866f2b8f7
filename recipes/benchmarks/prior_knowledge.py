"""Measures how many frames demonstrations and fine-tuning save. Run it again to continue after an interruption."""

import csv
import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import tyro

from tqc_torchrl import TQCConfig, make_trainer, resume_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run

Row = dict[str, Any]

COLUMNS = ("task", "variant", "seed", "frames", "eval_return")
COMMON_SETTINGS = {"critic_hidden": (64, 64), "actor_hidden": (64, 64), "random_frames": 1_000, "quiet": True}
# An episode returns 1 if it reaches the goal and 0 otherwise, so the mean return is the success rate.
SPARSE_SETTINGS = {"eval_every": 1_000, "eval_episodes": 20, "target_return": 0.9}
SPARSE_VARIANTS: dict[str, Row] = {
    "ratio and pretraining": {"demonstration_ratio": 0.5, "pretrain_updates": 2_000},
    "scratch": {},
}
CORRIDOR_CELLS = np.array([(-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)], float)
HOPPER_SETTINGS = {"frames": 30_000, "eval_episodes": 0}
HOPPER_VARIANTS: dict[str, Row] = {
    "source": {},
    "zero-shot": {"frames": 0},
    "fine-tuned": {"frames": 10_000},
    "scratch": {},
}
GRAVITY_SCALE = 1.2
TEST_EPISODES = 20


class SuccessReward(gymnasium.Wrapper):
    """Replaces the reward with 1 at a termination, and 0 elsewhere."""

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


def make_mountain_car() -> gymnasium.Env:
    return SuccessReward(gymnasium.make("MountainCarContinuous-v0"))


def compute_mountain_car_action(observation: np.ndarray) -> np.ndarray:
    """Accelerates in the direction of the velocity."""
    return np.sign(observation[1:])


def make_maze() -> gymnasium.Env:
    return gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)


def compute_maze_action(observation: dict[str, np.ndarray]) -> np.ndarray:
    """A PD controller that steers to the next cell of the corridor, and in the goal's cell to the goal."""
    position, velocity = np.split(observation["observation"], 2)
    goal = observation["desired_goal"]
    cell, goal_cell = (np.linalg.norm(CORRIDOR_CELLS - point, axis=1).argmin() for point in (position, goal))
    waypoint = goal if cell == goal_cell else CORRIDOR_CELLS[cell + np.sign(goal_cell - cell)]
    return 10 * (waypoint - position) - 2 * velocity


# The env factory, the demonstrating controller and the maximum number of frames.
SPARSE_TASKS: dict[str, tuple[Callable, Callable, int]] = {
    "maze": (make_maze, compute_maze_action, 40_000),
    "mountain_car": (make_mountain_car, compute_mountain_car_action, 12_000),
}


def record_episodes(env: gymnasium.Env, compute_action: Callable, count: int, seed: int) -> list[dict[str, Any]]:
    """Noise makes the controller imperfect, like a human operator."""
    rng, episodes = np.random.default_rng(seed), []
    for _ in range(count):
        observations, steps = [env.reset(seed=int(rng.integers(2**31)))[0]], []
        while not (steps and any(steps[-1][2:])):
            action = rng.normal(compute_action(observations[-1]).clip(-1, 1), 0.3).clip(-1, 1)
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        episode = dict(
            zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        )
        if isinstance(observations[0], dict):
            episode["observations"] = {key: [o[key] for o in observations] for key in observations[0]}
        episodes.append({"observations": observations} | episode)
    return episodes


def train_run(directory: Path, settings: Row, **components: Any) -> Row:
    if (directory / "config.toml").exists():
        trainer = resume_trainer(directory, **components)
    else:
        trainer = make_trainer(TQCConfig(**COMMON_SETTINGS | settings, out=str(directory)), **components)
    metrics = trainer.train()
    if not trainer.is_finished:
        sys.exit("Stopped before the end.")
    return {"frames": metrics["frames"], "eval_return": metrics.get("eval_return")}


def measure_sparse_task(task: str, variant: str, seed: int, directory: Path) -> Row:
    """Returns the first evaluation with 90% success, or else the last."""
    make_env, compute_action, frames = SPARSE_TASKS[task]
    demonstrations = None if variant == "scratch" else record_episodes(make_env(), compute_action, 20, seed)
    settings = SPARSE_SETTINGS | SPARSE_VARIANTS[variant] | {"frames": frames, "seed": seed}
    return train_run(directory / f"{task}-{variant}-{seed}", settings, env=make_env, demonstrations=demonstrations)


def make_hopper(gravity_scale: float) -> gymnasium.Env:
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity *= gravity_scale  # type: ignore[attr-defined]
    return env


def measure_hopper(variant: str, seed: int, directory: Path) -> Row:
    """Returns the final policy's mean return on new episodes. "zero-shot" is the source policy at `GRAVITY_SCALE`."""
    run_name = "source" if variant == "zero-shot" else variant
    source, run = (directory / f"hopper-{name}-{seed}" for name in ("source", run_name))
    settings = HOPPER_SETTINGS | HOPPER_VARIANTS[variant] | {"seed": seed}
    settings |= {"init_from": str(source)} if variant == "fine-tuned" else {}
    if variant != "zero-shot":
        train_run(run, settings, env=partial(make_hopper, 1.0 if run == source else GRAVITY_SCALE))
    test_env = partial(make_hopper, 1.0 if variant == "source" else GRAVITY_SCALE)
    mean_return = evaluate_run(run, TEST_EPISODES, env=test_env).returns.mean()
    return {"frames": settings["frames"], "eval_return": round(float(mean_return), 1)}


def main(
    tasks: tuple[Literal["maze", "mountain_car", "hopper"], ...] = ("maze", "mountain_car", "hopper"),
    seeds: tuple[int, ...] = (0, 1, 2),
    directory: Path = Path("runs/prior-knowledge"),
    results: Path = Path("runs/prior-knowledge.csv"),
) -> None:
    """Train the runs that `results` lacks in `directory`, and append one row for each."""
    if not results.exists():
        results.parent.mkdir(parents=True, exist_ok=True)
        results.write_text(",".join(COLUMNS) + "\n")
    finished = {tuple(row[:3]) for row in csv.reader(results.read_text().splitlines())}
    for task in tasks:
        variants = HOPPER_VARIANTS if task == "hopper" else SPARSE_VARIANTS
        measure = measure_hopper if task == "hopper" else partial(measure_sparse_task, task)
        for variant, seed in itertools.product(variants, seeds):
            if (task, variant, str(seed)) not in finished:
                row = {"task": task, "variant": variant, "seed": seed} | measure(variant, seed, directory)
                with results.open("a", newline="") as file:
                    csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)
                print(row, flush=True)


if __name__ == "__main__":
    tyro.cli(main)

"""Trains one agent on a partially observable task, and appends each evaluation to a CSV table.

Repeating a command continues an interrupted run, or extends it to more `frames`.

    python recipes/benchmarks/memory.py pendulum gru --frames 15000 --work runs/memory
"""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import memory_envs
import tyro

Task = Literal["pendulum", "cue", "half_cheetah"]
Agent = Literal["gru", "frame_stack", "memoryless", "recurrent_ppo"]

DEFAULT_TABLE = Path(__file__).with_name("results_memory.csv")
COLUMNS = ("task", "agent", "seed", "frames", "eval_return", "eval_success")
# The factory in memory_envs.py, the frames between evaluations and the episodes of each.
TASKS = {
    "pendulum": ("make_pendulum", 2_500, 20),
    "cue": ("DelayedCue", 2_500, 100),
    "half_cheetah": ("make_half_cheetah", 5_000, 5),
}
AGENTS: dict[str, dict[str, Any]] = {
    "gru": {"recurrent": "gru"},
    "frame_stack": {"frame_stack": 4, "stack_actions": True},
    "memoryless": {},
}


def main(
    task: tyro.conf.Positional[Task],
    agent: tyro.conf.Positional[Agent],
    frames: int,
    work: Path,
    seed: int = 0,
    table: Path = DEFAULT_TABLE,
) -> None:
    """Train, and append the evaluations that `table` lacks.

    Args:
        task: The env, from memory_envs.py.
        agent: The fast preset with a kind of memory, or sb3-contrib's RecurrentPPO.
        frames: The total number of env steps.
        work: The directory for the runs.
        seed: The run's seed.
        table: The CSV file, with one row per evaluation.
    """
    run_directory = work / f"{task}-{agent}-{seed}"
    if not table.exists():
        table.write_text(",".join(COLUMNS) + "\n")
    train = train_recurrent_ppo if agent == "recurrent_ppo" else train_tqc
    for frame_count, mean_return, success_rate in train(task, agent, frames, seed, run_directory):
        key = f"{task},{agent},{seed},{frame_count},"
        if not any(line.startswith(key) for line in table.read_text().splitlines()):
            with table.open("a") as file:
                file.write(f"{key}{mean_return:.2f},{success_rate}\n")


def train_tqc(task: Task, agent: Agent, frames: int, seed: int, run_directory: Path) -> Iterator[tuple]:
    from tqc_torchrl import TQCConfig, make_trainer, resume_trainer

    factory_name, eval_every, eval_episodes = TASKS[task]
    env = f"memory_envs:{factory_name}"
    if (run_directory / "config.toml").exists():
        resume_trainer(run_directory, frames=frames, env=env).train()
    else:
        settings: dict[str, Any] = {"eval_every": eval_every, "eval_episodes": eval_episodes, **AGENTS[agent]}
        make_trainer(TQCConfig(env, frames=frames, seed=seed, out=str(run_directory), threads=1, **settings)).train()
    with (run_directory / "metrics.csv").open() as file:
        for row in csv.DictReader(file):
            if row["eval_return"]:
                yield row["frames"], float(row["eval_return"]), row.get("eval_success", "")


def train_recurrent_ppo(task: Task, agent: Agent, frames: int, seed: int, run_directory: Path) -> Iterator[tuple]:
    """Uses the settings that RL Baselines3 Zoo tuned for HalfCheetah, from its hyperparams/ppo_lstm.yml."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    torch.set_num_threads(1)
    factory_name, eval_every, eval_episodes = TASKS[task]
    factory = getattr(memory_envs, factory_name)
    model_path, statistics_path = run_directory / "model.zip", run_directory / "statistics.pkl"
    envs = make_vec_env(factory, seed=seed)
    if statistics_path.exists():
        model = RecurrentPPO.load(model_path, VecNormalize.load(str(statistics_path), envs))
    else:
        sizes = {"pi": [256, 256], "vf": [256, 256]}
        model = RecurrentPPO(
            "MlpLstmPolicy",
            VecNormalize(envs, gamma=0.98),
            batch_size=64,
            n_steps=512,
            gamma=0.98,
            learning_rate=2.0633e-05,
            ent_coef=0.000401762,
            clip_range=0.1,
            n_epochs=20,
            gae_lambda=0.92,
            max_grad_norm=0.8,
            vf_coef=0.58096,
            policy_kwargs={
                "log_std_init": -2,
                "ortho_init": False,
                "activation_fn": torch.nn.ReLU,
                "net_arch": sizes,
            },
            seed=seed,
        )
    eval_envs = VecNormalize(make_vec_env(factory, eval_episodes, 10_000 + seed), training=False, norm_reward=False)
    run_directory.mkdir(parents=True, exist_ok=True)
    while model.num_timesteps < frames:
        model.learn(eval_every, reset_num_timesteps=False)
        sync_envs_normalization(model.env, eval_envs)
        yield model.num_timesteps, evaluate_policy(model, eval_envs, eval_episodes)[0], ""
        model.save(model_path)
        model.env.save(str(statistics_path))


if __name__ == "__main__":
    tyro.cli(main)

"""Compare TQC with DDPG, TD3, SAC and PPO on one env, writing run directories that `tqc plot` reads.

python recipes/compare_algorithms.py --env Pendulum-v1 --out runs/compare
tqc plot runs/compare/*
"""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

import tyro
from relatives import ALGORITHMS
from torchrl.collectors import Collector
from torchrl.trainers import Trainer

from tqc_torchrl import TQCConfig, make_trainer
from tqc_torchrl.envs.evaluation import run_episodes
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError, TQCError
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.precision import use_onednn_matmul
from tqc_torchrl.runtime import derive_seed, seed_everything

AlgorithmName = Literal["tqc", "ddpg", "td3", "sac", "ppo"]
COLUMNS = ("frames", "updates", "seconds", "eval_return")
EVALUATION_COUNT = 10


def train_baseline(name: str, config: TQCConfig) -> float:
    """Train on the CPU, and evaluate with the same episode seeds as TQC. Returns the last evaluation return."""
    with RunDirectory.reserve_new_run(config, name) as run:
        env_factory = EnvFactory(config.env)
    if [field.key for field in env_factory.fields] != ["observation"] or len(env_factory.fields[0].shape) != 1:
        raise InputError(f"This recipe's networks need one vector as the observation, which {config.env} lacks.")
    seed_everything(config.seed)
    env = env_factory.create_torchrl_env()
    env.set_seed(derive_seed(config.seed, "collection"))
    learner = ALGORITHMS[name](env_factory.fields[0].shape[0], env.action_spec)
    policy = Policy(learner.actor, env_factory.fields, env_factory.action_layout)
    sizes = {"frames_per_batch": learner.frames_per_batch, "init_random_frames": learner.random_frames}
    collector = Collector(env, learner.policy, auto_register_policy_transforms=False, **sizes)
    trainer = Trainer(
        collector=collector,
        total_frames=config.frames,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=learner.loss,
        optimization_stepper=learner,
        progress_bar=False,
    )
    rows, start_time = [{"frames": 0, "seconds": 0.0}], time.monotonic()

    def evaluate_if_due() -> None:
        nonlocal start_time
        frames = trainer.collected_frames
        if frames // config.eval_every > rows[-1]["frames"] // config.eval_every or frames >= config.frames:
            seconds = rows[-1]["seconds"] + time.monotonic() - start_time
            episodes = run_episodes(envs, policy, config.eval_episodes, derive_seed(config.seed, "evaluation"))
            rows.append(dict(zip(COLUMNS, (frames, learner.updates, seconds, episodes.returns.mean()), strict=True)))
            run.write_metrics(COLUMNS, rows[1:])
            print(f"{name}: {frames:,} frames, eval return {rows[-1]['eval_return']:,.1f}", flush=True)
            start_time = time.monotonic()

    trainer.register_op("post_steps", evaluate_if_due)
    run.create(config, algorithm=name.upper())
    with closing(env_factory.create_group()) as envs, use_onednn_matmul():
        trainer.train()
    run.unlock()
    return rows[-1]["eval_return"]


def main(
    env: str = "Pendulum-v1",
    frames: int = 15_000,
    ppo_frames: int | None = None,
    seeds: tuple[int, ...] = (0,),
    algorithms: tuple[AlgorithmName, ...] = ("tqc", "ddpg", "td3", "sac", "ppo"),
    out: Path = Path("runs/compare"),
) -> dict[tuple[str, int], float]:
    """Train each algorithm with each seed, on the CPU.

    Args:
        ppo_frames: PPO is less sample-efficient, so the default is six times `frames`.
    """
    returns = {}
    for seed in seeds:
        for name in algorithms:
            total_frames = (ppo_frames or 6 * frames) if name == "ppo" else frames
            config = TQCConfig(env, frames=total_frames, seed=seed, device="cpu", out=str(out / f"{name}-seed{seed}"))
            config = replace(config, eval_every=max(1, total_frames // EVALUATION_COUNT))
            if name == "tqc":
                trainer = make_trainer(config)
                metrics = trainer.train()
                if not trainer.is_finished:
                    raise KeyboardInterrupt
                returns[name, seed] = metrics["eval_return"]
            else:
                returns[name, seed] = train_baseline(name, config.resolved())
    print(f"To plot the curves: tqc plot {out}/*")
    return returns


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except TQCError as error:
        raise SystemExit(error) from error

"""Executes one run of the learning benchmark, writing a directory with a metrics.csv. learning.py calls it."""

import csv
import sys
from pathlib import Path
from typing import Any

from learning_suites import INITIAL_FRAMES, PEERS, SETTINGS, Run

from tqc_torchrl import TQCConfig


def train_tqc_torchrl(run: Run, run_directory: Path, device: str) -> None:
    from tqc_torchrl import make_trainer, resume_trainer

    initial_frames = INITIAL_FRAMES.get(run.setting, run.frames)
    if (run_directory / "config.toml").exists():
        trainer = resume_trainer(run_directory)
    else:
        common: dict[str, Any] = {"env": run.env, "frames": initial_frames, "seed": run.seed}
        trainer = make_trainer(TQCConfig(**common, **SETTINGS[run.setting], device=device, out=str(run_directory)))
    trainer.train()
    if trainer.is_finished and trainer.config.frames < run.frames:
        trainer = resume_trainer(run_directory, frames=run.frames)
        trainer.train()
    if not trainer.is_finished:
        sys.exit("Stopped before the end.")


def train_peer(run: Run, run_directory: Path, device: str) -> None:
    if (run_directory / "metrics.csv").exists():
        return
    from contenders import use_onednn
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    if run.setting == "sbx":
        from sbx import TQC
    else:
        import torch
        from sb3_contrib import TQC
        from sb3_contrib.tqc import tqc

        from tqc_torchrl.precision import raise_malloc_trim_threshold

        # These speed up sb3-contrib without changing its results.
        use_onednn()
        raise_malloc_trim_threshold()
        torch.distributions.Distribution.set_default_validate_args(False)
        tqc.quantile_huber_loss = torch.compile(tqc.quantile_huber_loss)
    config = TQCConfig(env=run.env, preset="small").resolved()
    model = TQC(
        "MlpPolicy",
        run.env,
        top_quantiles_to_drop_per_net=int(config.drop_per_critic),
        learning_starts=config.random_frames,
        train_freq=config.frames_per_batch,
        gradient_steps=config.frames_per_batch,
        policy_kwargs={} if run.setting == "sbx" else {"optimizer_kwargs": {"fused": True}},
        seed=run.seed,
        device=device,
    )
    envs, rows = make_vec_env(run.env, seed=10_000 + run.seed), []
    while model.num_timesteps < run.frames:
        model.learn(config.eval_every, reset_num_timesteps=False)
        rows.append((model.num_timesteps, evaluate_policy(model, envs, config.eval_episodes)[0]))
        print(*rows[-1], flush=True)
    run_directory.mkdir(exist_ok=True)
    with (run_directory / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("frames", "eval_return"), *rows])


if __name__ == "__main__":
    setting, env, frames, seed, run_directory, device = sys.argv[1:]
    (train_peer if setting in PEERS else train_tqc_torchrl)(
        Run(setting, env, int(frames), int(seed)), Path(run_directory), device
    )

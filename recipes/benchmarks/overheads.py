"""Times everything except the update: the host loop, collection, acting, checkpoints and start-up.

Run it on an idle machine: python recipes/benchmarks/overheads.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

import gymnasium
import numpy as np
import psutil
import torch
import tyro
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from tqc_torchrl import TQCConfig, load_policy, make_trainer, resume_trainer
from tqc_torchrl.learner.update import METRIC_NAMES

Section = Literal["host", "checkpoint", "collection", "start-up"]
ENV = "HalfCheetah-v5"
_FRAMES, _REPEATS = 6_400, 5


class TimedEnv(gymnasium.Wrapper):
    """Adds up the time spent inside the wrapped env."""

    seconds = 0.0

    def step(self, action: np.ndarray) -> Any:
        start = time.perf_counter()
        result = self.env.step(action)
        TimedEnv.seconds += time.perf_counter() - start
        return result


class HostReadCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return operator(*args, **kwargs or {})


def create_trainer(output_directory: Path, env: Any = None, **settings: Any) -> Any:
    defaults = {"frames": 10**9, "device": "cpu", "quiet": True, "compile": False, "eval_every": 0}
    return make_trainer(TQCConfig(env=ENV, out=str(output_directory), **defaults | settings), env=env)


def time_interleaved(**jobs: Callable[[], object]) -> dict[str, float]:
    """Return the median seconds of each job."""
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_REPEATS):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            durations[name].append(time.perf_counter() - start)
    return {name: median(values) for name, values in durations.items()}


def measure_host_time(scratch: Path) -> None:
    """Run the `fast` preset with a no-op in place of the updates."""
    trainer = create_trainer(scratch / "host-time", lambda: TimedEnv(gymnasium.make(ENV)), random_frames=1000)
    metrics, samples = TensorDict({name: torch.zeros(()) for name in METRIC_NAMES}), []

    def skip_updates(count: int) -> TensorDict:
        trainer.stepper.updates += count
        return metrics

    def record_round() -> None:
        if trainer.collected_frames >= 2000:
            samples.append((time.perf_counter() - TimedEnv.seconds, TimedEnv.seconds, trainer.collected_frames))
        if trainer.collected_frames >= 22_000:
            trainer.request_stop()

    trainer.stepper.update_from_replay = skip_updates
    trainer.register_op("post_steps", record_round)
    trainer.train()
    host_seconds, env_seconds, frames = np.subtract(samples[-1], samples[0])
    print(f"µs per frame of `fast`: {1e6 * host_seconds / frames:.0f} host, {1e6 * env_seconds / frames:.0f} env.step")


def count_host_reads(scratch: Path) -> None:
    trainer, counts = create_trainer(scratch / "host-reads", random_frames=200, frames=500), []
    trainer.register_op("post_steps", lambda: counts.append(counter.count))
    with HostReadCounter() as counter:
        trainer.train()
    print("host reads in each of the last rounds, from collection to the end of the updates:", np.diff(counts)[-4:-1])


def measure_collection(scratch: Path, env_count: int) -> None:
    """A policy with two hidden layers of 256 samples the actions in each loop."""
    from sb3_contrib import TQC
    from stable_baselines3.common.env_util import make_vec_env

    trainer = create_trainer(scratch / "unused", preset="small", num_envs=env_count, frames_per_batch=64)
    trainer.publisher.send_weights(warming_up=False)
    rollouts, actor = iter(trainer.rollout_source), trainer.policy.actor
    envs = [gymnasium.make(ENV) for _ in range(env_count)]
    observations = [env.reset()[0] for env in envs]
    model, vector_env = TQC("MlpPolicy", ENV, device="cpu"), make_vec_env(ENV, env_count)

    @torch.no_grad()
    def run_raw_loop(use_policy: bool) -> None:
        actions = np.zeros((env_count, 6), np.float32)
        for _ in range(_FRAMES // env_count):
            if use_policy:
                inputs = [torch.from_numpy(np.array(observations, np.float32))]
                actions = actor.act(inputs, torch.randn(env_count, 6)).numpy()
            for env_index, env in enumerate(envs):
                observations[env_index], _, terminated, truncated, _ = env.step(actions[env_index])
                if terminated or truncated:
                    observations[env_index] = env.reset()[0]

    def run_sb3_loop() -> None:
        batch = vector_env.reset()
        for _ in range(_FRAMES // env_count):
            batch = vector_env.step(model.predict(batch)[0])[0]

    seconds = time_interleaved(
        tqc=lambda: [next(rollouts) for _ in range(_FRAMES // 64)],
        raw=partial(run_raw_loop, True),
        sb3=run_sb3_loop,
        simulator=partial(run_raw_loop, False),
    )
    print(
        f"collection, {env_count} envs, µs per frame:", {name: round(1e6 * s / _FRAMES) for name, s in seconds.items()}
    )


def measure_checkpoint(run_directory: Path) -> None:
    trainer, process, row_count = create_trainer(run_directory, preset="small"), psutil.Process(), 1_000_000
    buffer = trainer.replay_buffer

    def fill_and_save() -> None:
        rows, memory = buffer[:1000].clone(), [process.memory_info().rss]
        for _ in range(2):
            for _ in range(row_count // len(rows)):
                buffer.extend(rows)
            memory.append(process.memory_info().rss)
        raw_bytes, (first_growth, second_growth) = row_count * 4 * (17 + 6 + 17 + 1 + 1), np.diff(memory)
        print(f"replay: {first_growth / raw_bytes:.2f} of the raw rows; {second_growth / 1e6:.1f} MB more on wrapping")
        seconds = time_interleaved(save=trainer.save_checkpoint)["save"]
        size = next(trainer.run.checkpoints.iterdir()).stat().st_size
        print(f"checkpoint of a million rows: {seconds:.2f} s to write, {size / 1e6:.0f} MB")
        trainer.request_stop()

    trainer.register_op("post_steps", lambda: len(buffer) >= 1000 and fill_and_save())
    trainer.train()
    print(f"resuming from it: {time_interleaved(load=lambda: resume_trainer(run_directory).close())['load']:.2f} s")


def measure_acting(run_directory: Path) -> None:
    from sb3_contrib import TQC

    policy, model = load_policy(run_directory), TQC("MlpPolicy", ENV, device="cpu")
    for shape in ((17,), (64, 17)):
        inputs = [np.random.default_rng(0).normal(size=shape)] * 2000
        seconds = time_interleaved(
            tqc=lambda inputs=inputs: [policy.act(observation) for observation in inputs],
            sb3=lambda inputs=inputs: [model.predict(observation, deterministic=True) for observation in inputs],
        )
        print(f"acting on {shape}, µs:", {name: round(1e6 * s / 2000, 1) for name, s in seconds.items()})


def measure_start_up(scratch: Path) -> None:
    def time_command(*arguments: str) -> float:
        variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "cache"), "TMPDIR": str(scratch)}
        command, start = [sys.executable, "-m", "tqc_torchrl", "train", *arguments], time.time()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=variables, cwd=scratch)
        return round(time.time() - start, 2)

    one_cycle = ("--random-frames", "300", "--frames", "302", "--eval-episodes", "0")
    seconds = {"--help": time_command("--help"), "cold": time_command(*one_cycle), "warm": time_command(*one_cycle)}
    print("seconds from launch to exit, with two updates of `fast`:", seconds)


def main(sections: tuple[Section, ...] = ("host", "checkpoint", "collection", "start-up")) -> None:
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        if "host" in sections:
            measure_host_time(scratch)
            count_host_reads(scratch)
        if "checkpoint" in sections:
            measure_checkpoint(scratch / "run")
            measure_acting(scratch / "run")
        for env_count in (1, 8, 64) if "collection" in sections else ():
            measure_collection(scratch, env_count)
        if "start-up" in sections:
            measure_start_up(scratch)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

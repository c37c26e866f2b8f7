"""Trains `fast` in real time on a pendulum that paces itself, and reports the gaps between its steps."""

import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
import tyro

from tqc_torchrl import TQCConfig, make_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run


class PacedEnv(gymnasium.Wrapper):
    """`step` returns at the next tick of a fixed clock. `gaps` are the seconds from a return to the next call."""

    def __init__(self, env: gymnasium.Env, rate: float) -> None:
        super().__init__(env)
        self.gaps: list[float] = []
        self._period, self._last_return = 1 / rate, 0.0

    def step(self, action: Any) -> Any:
        if self._last_return:
            self.gaps.append(time.perf_counter() - self._last_return)
        result = self.env.step(action)
        time.sleep(self._period - time.perf_counter() % self._period)
        self._last_return = time.perf_counter()
        return result


def main(frames: int = 10_000, rate: float = 50, random_frames: int = 1_000, seed: int = 0) -> None:
    env = PacedEnv(gymnasium.make("Pendulum-v1"), rate)
    with tempfile.TemporaryDirectory() as directory:
        config = TQCConfig(frames=frames, random_frames=random_frames, seed=seed, realtime=True, out=directory)
        metrics = make_trainer(config, env=env).train()
        mean_return = evaluate_run(directory, 20, env="Pendulum-v1").returns.mean()
    median, p99, maximum = 1e3 * np.quantile(env.gaps, [0.5, 0.99, 1])
    print(f"Gap between steps: median {median:.2f} ms, 99th percentile {p99:.2f} ms, maximum {maximum:.2f} ms")
    print(f"{metrics['updates']:,} updates, policy lag {metrics['policy_lag']:.0f} frames, return {mean_return:.0f}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

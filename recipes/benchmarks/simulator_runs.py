"""Executes one measurement of simulators.py, and prints each result as a line of JSON."""

import inspect
import json
import os
import resource
import runpy
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from gymnasium import spaces

from tqc_torchrl import TQCConfig, make_trainer
from tqc_torchrl.envs.simulators import playground
from tqc_torchrl.envs.simulators.base import Simulator, SimulatorStep

EVALUATION_ENV_COUNTS = {"cuda": 128, "cpu": 8}  # 128 is Brax's default.
# Vector steps before and during a throughput measurement. On a CPU, one takes over 10 seconds.
THROUGHPUT_STEP_COUNTS = {"cuda": (30, 300), "cpu": (2, 2)}
FASTTD3_SETTINGS = dict(
    num_envs=1_024,
    frames_per_batch=1_024,
    batch_size=32_768,
    updates_per_step=2,
    critic_hidden=(1_024, 512, 256),
    actor_hidden=(512, 256, 128),
    critic_norm="none",
    actor_norm="none",
    project_weights=False,
    weight_decay=0.1,
    n_step=3,
    buffer_size=10_240 * 1_024,
)


class BudgetExhaustedError(Exception):
    """Ends a contender's training loop."""


class SyntheticSimulator(Simulator):
    """Has the sizes of mjlab's G1 task and almost no cost, which maximizes the share of everything else."""

    max_episode_steps = 1_000

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.single_action_space = num_envs, spaces.Box(-1, 1, (29,))
        self._observations = torch.randn(2, num_envs, 111, device=device)
        self._read_observation_layout(self.reset(0))

    def reset(self, seed: int) -> dict[str, torch.Tensor]:
        self._observations = self._observations.flip(0)
        return {"actor": self._observations[0, :, :99], "critic": self._observations[0]}

    def step(self, action: torch.Tensor) -> SimulatorStep:
        observation, reward = self.reset(0), -action.square().mean(1)
        return SimulatorStep(observation, reward, action[:, 0] > 0.99, action[:, 1] > 0.99, observation)


class Clock:
    """Reads CPU seconds on a CPU, and wall-clock seconds after all queued work on a GPU."""

    def __init__(self, device: str) -> None:
        self.device, self.totals = device, Counter[str]()
        self.hardware = torch.cuda.get_device_name() if device == "cuda" else "1 CPU core"

    def read(self) -> float:
        if self.device == "cpu":
            compiler_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            return time.process_time() + compiler_usage.ru_utime + compiler_usage.ru_stime
        torch.cuda.synchronize()
        return time.perf_counter()

    def add_timer(self, owner: Any, method_name: str) -> None:
        """Accumulates the time spent in that method in ``totals[method_name]``."""
        method = getattr(owner, method_name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start = self.read()
            result = method(*args, **kwargs)
            self.totals[method_name] += self.read() - start
            return result

        setattr(owner, method_name, call_timed)

    def print_row(self, **values: Any) -> None:
        rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in values.items()}
        print(json.dumps({"hardware": self.hardware} | rounded), flush=True)


def create_simulator(task: str, env_count: int, device: str) -> Simulator:
    if task == "synthetic":
        return SyntheticSimulator(env_count, device)
    playground.list_tasks()
    return playground.load_task(task, env_count, torch.device(device, 0), None, {})


def build_trainer(device: str, components: dict[str, Any], **settings: Any) -> Any:
    defaults = {"preset": "parallel", "device": device, "quiet": True, "out": "run", "checkpoint_minutes": 1e6}
    return make_trainer(TQCConfig(**defaults | settings), **components)


def time_iterations(trainer: Any, clock: Clock, warm_up_count: int, count: int) -> Counter[str]:
    """Returns the seconds of `count` iterations under "total", and the clock's totals during them."""
    readings = []

    def record_iteration() -> None:
        if trainer.learner.updates:
            readings.append(None)
            if len(readings) in (warm_up_count, warm_up_count + count):
                readings[-1] = Counter(clock.totals, total=clock.read())
            if len(readings) == warm_up_count + count:
                trainer.request_stop("measured")

    trainer.save_checkpoint = trainer.lifecycle.save_checkpoint = lambda: None
    trainer.register_op("post_steps", record_iteration)
    trainer.train()
    return readings[-1] - readings[warm_up_count - 1]


def measure_overhead(env_count: int, settings: dict, device: str) -> None:
    """On a GPU the timers synchronize, so host time that would overlap the updates counts in full."""
    clock, simulator = Clock(device), SyntheticSimulator(env_count, device)
    warm_up_count, count = (1, 1) if device == "cpu" else (5, 40)
    trainer = build_trainer(device, {"env": simulator}, eval_episodes=0, frames=200 * env_count, **settings)
    clock.add_timer(simulator, "step")
    clock.add_timer(trainer.learner, "update_from_replay")
    seconds = time_iterations(trainer, clock, warm_up_count, count)
    overhead = seconds["total"] - seconds["step"] - seconds["update_from_replay"]
    scale = 1e3 * env_count / (count * trainer.config.frames_per_batch)
    host_bytes = 1_024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    clock.print_row(
        envs=env_count,
        batch_size=trainer.config.batch_size,
        simulator_ms=scale * seconds["step"],
        update_ms=scale * seconds["update_from_replay"],
        overhead_ms=scale * overhead,
        overhead_percent=100 * overhead / seconds["total"],
        peak_mb=round((torch.cuda.max_memory_allocated() if device == "cuda" else host_bytes) / 1e6),
    )


def measure_throughput(contender: str, task: str, clone: str, device: str) -> None:
    clock, env_count = Clock(device), FASTTD3_SETTINGS["num_envs"]
    simulator = create_simulator(task, env_count, device)
    warm_up_count, count = THROUGHPUT_STEP_COUNTS[device]
    if contender == "tqc":
        frames = 2 * (warm_up_count + count + 40) * env_count
        trainer = build_trainer(device, {"env": simulator}, eval_episodes=0, frames=frames, **FASTTD3_SETTINGS)
        seconds = time_iterations(trainer, clock, warm_up_count, count)["total"]
    else:
        seconds = time_fasttd3(simulator, clone, clock, warm_up_count, count)
    clock.print_row(task=task, contender=contender, steps=count, frames_per_second=count * env_count / seconds)


def time_fasttd3(simulator: Simulator, clone: str, clock: Clock, warm_up_count: int, count: int) -> float:
    """Runs FastTD3's own training script, with its settings for CheetahRun, on the same simulator as TQC."""
    readings, first_update_step = [], 11

    def select_input(observation: Any) -> torch.Tensor:
        return (observation["critic"] if isinstance(observation, dict) else observation).clone()

    def step(action: torch.Tensor) -> tuple[Any, ...]:
        is_timed = len(readings) - first_update_step in (warm_up_count, warm_up_count + count)
        readings.append(clock.read() if is_timed else None)
        if len(readings) > first_update_step + warm_up_count + count:
            raise BudgetExhaustedError
        result = simulator.step(action)
        info = {"time_outs": result.truncated, "observations": {"raw": {"obs": select_input(result.final_observation)}}}
        return select_input(result.observation), result.reward, (result.terminated | result.truncated).float(), info

    observation = select_input(simulator.reset(0))
    sizes = {"num_envs": len(observation), "num_obs": observation.shape[1], "asymmetric_obs": False}
    envs = SimpleNamespace(
        **sizes, num_actions=simulator.single_action_space.shape[0], step=step, reset=observation.clone
    )
    sys.modules["environments.mujoco_playground_env"] = SimpleNamespace(make_env=lambda *_, **__: (envs, None, None))
    sys.modules["wandb"] = SimpleNamespace()
    sys.path.insert(0, os.path.join(clone, "fast_td3"))
    sys.argv = ["train.py", "--env-name", "CheetahRun", "--no-use-wandb", "--eval-interval", "0"]
    sys.argv += ["--render-interval", "0", "--cuda" if clock.device == "cuda" else "--no-cuda"]
    with suppress(BudgetExhaustedError):
        runpy.run_path(os.path.join(clone, "fast_td3", "train.py"), run_name="__main__")
    return readings[-1] - readings[first_update_step + warm_up_count]


def measure_learning(contender: str, task: str, seed: int, seconds: float, settings: dict, device: str) -> None:
    """Training time includes construction and compilation, but not the deterministic evaluations."""
    clock = Clock(device)
    start = clock.read()

    def record_evaluation(frames: int, mean_return: float) -> None:
        elapsed = clock.read() - start - clock.totals.total()
        row = {"task": task, "contender": contender, "seed": seed, "frames": frames, "seconds": elapsed}
        clock.print_row(**row, eval_return=float(mean_return))
        if elapsed > seconds:
            raise BudgetExhaustedError

    with suppress(BudgetExhaustedError):
        if contender == "tqc":
            train_tqc(task, seed, settings, clock, record_evaluation)
        else:
            train_brax(contender, task, seed, clock, record_evaluation)


def train_tqc(task: str, seed: int, settings: dict, clock: Clock, record: Callable[[int, float], None]) -> None:
    episode_count = EVALUATION_ENV_COUNTS[clock.device]
    evaluation = SimpleNamespace(create=partial(create_simulator, task, episode_count, clock.device))
    clock.add_timer(evaluation, "create")
    callback = SimpleNamespace(on_evaluation=lambda trainer, row: record(row["frames"], row["eval_return"]))
    components = {"eval_env": evaluation.create(), "callbacks": [callback]}
    settings = {"env": f"playground/{task}", "seed": seed, "eval_episodes": episode_count} | settings
    trainer = build_trainer(clock.device, components, **settings)
    clock.add_timer(trainer.evaluator, "evaluate")
    trainer.train()


def train_brax(contender: str, task: str, seed: int, clock: Clock, record: Callable[[int, float], None]) -> None:
    """Uses Playground's tuned settings. Only the evaluations differ: they are deterministic, and more frequent."""
    import jax
    from brax.training import acting
    from brax.training.agents.ppo import train as ppo
    from brax.training.agents.sac import networks as sac_networks
    from brax.training.agents.sac import train as sac
    from mujoco_playground import registry, wrapper
    from mujoco_playground.config import dm_control_suite_params

    if not hasattr(jax, "device_put_replicated"):  # Brax 0.14 calls it, and JAX 0.10 has removed it.
        jax.device_put_replicated = lambda tree, devices: jax.tree.map(lambda x: jax.numpy.asarray(x)[None], tree)
    train = {"ppo": ppo.train, "sac": sac.train}[contender]
    settings = dict(getattr(dm_control_suite_params, f"brax_{contender}_config")(task))
    if contender == "sac":
        settings["network_factory"] = partial(sac_networks.make_sac_networks, **settings["network_factory"])
        settings["num_evals"] = 1 + settings["num_timesteps"] // (32_000 if clock.device == "cpu" else 250_000)
        if clock.device == "cpu":  # Its steps there slow down with the capacity, which a short run never fills.
            settings["max_replay_size"] = 262_144
    else:  # The same number of training steps, and of resets between them.
        settings["num_evals"] = 1 + (settings["num_evals"] - 1) * settings["num_resets_per_eval"]
        settings["num_resets_per_eval"] = 1
    settings = {name: value for name, value in settings.items() if name in inspect.signature(train).parameters}
    clock.add_timer(acting.Evaluator, "run_evaluation")
    train(
        registry.load(task, config_overrides={"impl": playground.get_default_backend(torch.device(clock.device))}),
        **settings,
        seed=seed,
        deterministic_eval=True,
        num_eval_envs=EVALUATION_ENV_COUNTS[clock.device],
        max_devices_per_host=1,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        progress_fn=lambda frames, metrics: record(frames, metrics["eval/episode_reward"]),
    )


if __name__ == "__main__":
    stage, arguments = sys.argv[1], json.loads(sys.argv[2])
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if arguments["device"] == "cpu":
        os.environ.update(JAX_PLATFORMS="cpu", TORCHINDUCTOR_COMPILE_THREADS="1")
        os.sched_setaffinity(0, {psutil.Process().cpu_num()})
        torch.set_num_threads(1)
    if "clone" in arguments:
        arguments["clone"] = os.path.abspath(arguments["clone"])
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        if stage == "learning":  # JAX keeps no compile cache between runs, so torch gets none either.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(working_directory, "inductor")
        {"overhead": measure_overhead, "throughput": measure_throughput, "learning": measure_learning}[stage](
            **arguments
        )

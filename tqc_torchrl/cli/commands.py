"""The subcommands. Each imports its dependencies when it runs, so that --help needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional, Suppress

from tqc_torchrl.config.schema import Bound, TQCConfig
from tqc_torchrl.config.sweep import create_member_configs
from tqc_torchrl.errors import InputError, TQCError
from tqc_torchrl.processes import select_headless_renderer


def train(
    settings: Annotated[TQCConfig, tyro.conf.arg(name="")] = TQCConfig(),  # noqa: B008
    config: Path | None = None,
    seeds: tuple[int, ...] = (),
    sweep: dict[str, list[Any]] = {},  # noqa: B006
    batch_agents: bool | None = None,
    untrusted_run: Suppress[Path | None] = None,
    explicit_names: Suppress[tuple[str, ...]] = (),
) -> bool:
    """Train a policy in a new run directory.

    Args:
        config: A TOML file of settings, such as a run's config.toml. Flags override it.
        seeds: Train one run per seed, as a group. By default, one run.
        sweep: Train one run for each combination of these values and each seed, as a group.
        batch_agents: Whether a group's agents share one batched update. By default, whichever is faster.
    """
    from tqc_torchrl.persistence.inheritance import inherit_env_settings, inherit_settings
    from tqc_torchrl.persistence.run_directory import RunDirectory

    if settings.init_from and "init_from" not in sweep:
        settings = inherit_settings(settings, explicit_names)
        if "env" not in (*explicit_names, *sweep):
            settings, untrusted_run = inherit_env_settings(settings, explicit_names), Path(str(settings.init_from))
    untrusted_directory = untrusted_run and RunDirectory(untrusted_run).get_untrusted_directory()
    if seeds or sweep:
        create_member_configs(settings, seeds or None, sweep)  # Refuses invalid settings before torch is imported.
        from tqc_torchrl.training.sweep import train_sweep

        return train_sweep(
            settings,
            seeds=seeds or None,
            sweep=sweep,
            batch_agents=batch_agents,
            untrusted_directory=untrusted_directory,
        )
    settings.resolved()  # Refuses invalid settings before torch is imported.
    from tqc_torchrl.training.builders import make_trainer

    trainer = make_trainer(settings, untrusted_directory=untrusted_directory)
    trainer.train()
    return trainer.is_finished


def resume(
    run: Positional[Path],
    frames: int | None = None,
    device: str | None = None,
    env: str | None = None,
    batch_agents: bool | None = None,
) -> bool:
    """Continue a run, or a group of runs, from its last checkpoint.

    Args:
        run: The run directory.
        frames: A new total, to extend the run. By default, the saved one.
        device: The learner's device. By default, the saved one.
        env: The env. Its module may be inside the run directory. By default, the saved one.
        batch_agents: Whether a group's agents share one batched update. By default, whichever is faster.
    """
    from tqc_torchrl.persistence.run_directory import RunDirectory

    if "seeds" in RunDirectory(run).read_manifest():
        from tqc_torchrl.training.sweep import resume_sweep

        return resume_sweep(run, frames=frames, device=device, env=env, batch_agents=batch_agents)
    from tqc_torchrl.training.builders import resume_trainer

    trainer = resume_trainer(run, frames=frames, device=device, env=env)
    trainer.train()
    return trainer.is_finished


def evaluate(
    run: Positional[Path],
    episodes: int = 20,
    seed: int = 0,
    best: bool = False,
    video: Path | None = None,
    env: str | None = None,
    env_kwargs: dict[str, Any] = {},  # noqa: B006
) -> None:
    """Evaluate a policy on new episodes.

    Args:
        run: A run directory, a group of runs, or a policy file.
        episodes: The number of episodes.
        seed: The seed of the episodes.
        best: Use the policy with the best evaluation instead of the last one.
        video: Record the first episode to this .mp4 file.
        env: The env. Its module may be inside the run directory. By default, the saved one.
        env_kwargs: Keyword arguments for the env, as name=value. They override the saved ones.
    """
    if video is not None:
        select_headless_renderer()
    from tqc_torchrl.analysis.evaluate import evaluate_group, evaluate_run, format_group_results, format_results
    from tqc_torchrl.persistence.run_directory import RunDirectory

    options: dict[str, Any] = {"seed": seed, "best": best, "env": env, "env_kwargs": env_kwargs}
    if video is None and run.expanduser().is_dir() and "seeds" in RunDirectory(run).read_manifest():
        print(format_group_results(evaluate_group(run, episodes, **options)))
        return
    print(format_results(evaluate_run(run, episodes, video=video, **options)))
    if video is not None:
        print(f"The video is in {video}")


def export(run: Positional[Path], file: Positional[Path], best: bool = False) -> None:
    """Export a run's policy as an ONNX file.

    Args:
        run: The run directory, or a policy file.
        file: The .onnx file to write.
        best: Use the policy with the best evaluation instead of the last one.
    """
    if file.suffix.lower() != ".onnx":
        raise InputError(f"The file name must end in .onnx, got {file}.")
    from tqc_torchrl.persistence.policy_file import load_policy
    from tqc_torchrl.policy.export import export_onnx

    export_onnx(load_policy(run, best=best), file)
    print(f"The policy is in {file}")


def plot(
    runs: Positional[tuple[Path, ...]],
    out: Path = Path("curves.png"),
    metric: str = "eval_return",
    labels: tuple[str, ...] = (),
    x_axis: Literal["frames", "seconds"] = "frames",
) -> None:
    """Plot learning curves in one panel per task, and print a summary table.

    Args:
        runs: Directories that are searched recursively for runs.
        out: The image file to write.
        metric: A column of metrics.csv.
        labels: One name per directory, or else one per setting. By default, the settings that differ.
        x_axis: The horizontal axis: env steps or training time.
    """
    from tqc_torchrl.analysis.plots import plot_runs

    print(plot_runs(runs, out, metric=metric, labels=labels, x_axis=x_axis))
    print(f"The curves are in {out}")


def report(
    runs: Positional[tuple[Path, ...]],
    format: Literal["table", "csv", "markdown", "latex"] | None = None,
    out: Path | None = None,
    metric: str = "eval_return",
    frames: int | None = None,
    labels: tuple[str, ...] = (),
    score_ranges: tuple[str, ...] = (),
) -> None:
    """Tabulate the mean and interquartile mean of runs, per task and across tasks.

    Args:
        runs: Directories that are searched recursively for runs.
        format: The table's format. By default, that of the suffix of out, or else table.
        out: The .txt, .csv, .md or .tex file to write. By default, standard output.
        metric: A column of metrics.csv.
        frames: The frame at which runs are compared. By default, the last one that all runs of a row reached.
        labels: One name per directory, or else one per setting. By default, the settings that differ.
        score_ranges: TASK=LOW,HIGH for each task: the values that are normalized to 0 and 1 across tasks.
            By default, the extremes of the task's curves.
    """
    ranges = dict(map(_parse_score_range, score_ranges))
    if len(ranges) < len(score_ranges):
        raise InputError(f"score_ranges names a task twice: {' '.join(score_ranges)}.")
    from tqc_torchrl.analysis.report import report_runs

    result = report_runs(runs, metric=metric, frames=frames, labels=labels, score_ranges=ranges)
    if out is None:
        print(result.format_table(format or "table"))
    else:
        result.write_table(out, format)
        print(f"The table is in {out}")


def audit(run: Positional[Path], effort: float = 1.0, seed: int = 0, env: str | None = None) -> None:
    """Compare a run's value estimates with the Monte Carlo returns of its policy.

    Args:
        run: The run directory. The report and the figures are written to audit/ inside it.
        effort: Multiplies the rollout count. Four times as many rollouts halve the confidence intervals.
        seed: The seed of the rollouts.
        env: The env. Its module may be inside the run directory. By default, the saved one.
    """
    from tqc_torchrl.analysis.audit.run import audit_run

    print(*audit_run(run, effort=effort, seed=seed, env=env)["findings"], sep="\n")
    print(f"The report and the figures are in {run / 'audit'}")


def check_env(
    env: Positional[str],
    env_kwargs: dict[str, Any] = {},  # noqa: B006
    collector: str | None = None,
    replay_buffer: str | None = None,
    action_bounds: tuple[Bound, ...] = (),
) -> None:
    """Check an env for faults that prevent learning. Sends random actions from the whole action space.

    Args:
        env: A Gymnasium id, my_module:MyEnv-v0, my_module:function, mjlab/Task or playground/Task.
        env_kwargs: Keyword arguments for the env, as name=value.
        collector: Also check my_module:function, which builds a collector from an env factory.
        replay_buffer: Also check my_module:function, which builds an empty replay buffer.
        action_bounds: Bound or narrow the actions, as for tqc train. By default, the env's bounds.
    """
    action_bounds = TQCConfig(action_bounds=action_bounds).resolved().action_bounds
    from tqc_torchrl.analysis.checks import collection, environment

    make_collector, make_buffer = (_import_function(name) if name else None for name in (collector, replay_buffer))
    findings = environment.check_env(env, action_bounds=action_bounds, **env_kwargs)
    if make_collector or make_buffer:
        findings += collection.check_collection(env, make_collector, make_buffer and make_buffer(), **env_kwargs)
    print("\n".join(map(str, findings)) or f"No fault was found in {env}.")
    if fault_count := sum(finding.is_fault for finding in findings):
        raise TQCError(f"Found {fault_count} fault{'s' * (fault_count > 1)}.")


def _parse_score_range(text: str) -> tuple[str, tuple[float, float]]:
    task, _, bounds = text.rpartition("=")
    try:
        low, high = map(float, bounds.split(","))
    except ValueError as error:
        raise InputError(f"score_ranges needs TASK=LOW,HIGH, such as Hopper-v5=0,3500; got {text!r}.") from error
    return task, (low, high)


def import_sb3(
    model: Positional[Path],
    env: str,
    out: Path | None = None,
    env_kwargs: dict[str, Any] = {},  # noqa: B006
    wrappers: tuple[str, ...] = (),
    max_episode_steps: int | None = None,
    action_bounds: tuple[Bound, ...] = (),
    skip_normalization_check: bool = False,
) -> None:
    """Convert an sb3-contrib TQC model into a run directory.

    Args:
        model: The .zip file that model.save() wrote. Nothing in it is executed.
        env: The env that the model was trained on, as for tqc train.
        out: The run directory. By default, a new directory in runs/.
        env_kwargs: Keyword arguments for the env, as name=value.
        wrappers: The Gymnasium wrappers that the model was trained with, as for tqc train.
        max_episode_steps: The time limit of an episode. By default, the env's own.
        action_bounds: Bound or narrow the actions, as for tqc train. By default, the env's bounds.
        skip_normalization_check: Do not check for VecNormalize. The check may run the policy on the env.
    """
    from tqc_torchrl.training.sb3 import importer

    run = importer.import_sb3(
        model,
        env,
        out,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        max_episode_steps=max_episode_steps,
        action_bounds=action_bounds,
        skip_normalization_check=skip_normalization_check,
    )
    print(f"The actor, the critics and alpha are in {run}")


def _import_function(name: str) -> Callable[..., Any]:
    from tqc_torchrl.envs.imports import import_object

    if not callable(function := import_object(name)):
        raise InputError(f"{name!r} is not a function. Write it as my_module:function.")
    return function

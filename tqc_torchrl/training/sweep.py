"""`train_sweep` and `resume_sweep`: a group of runs, one for each combination of swept values and seed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.config.sweep import create_member_configs, split_seeds
from tqc_torchrl.config.toml_file import get_explicit_keys
from tqc_torchrl.config.validation import convert_field_types
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.training.builders import make_trainer, resolve_resume_device, resume_trainer
from tqc_torchrl.training.progress import Progress
from tqc_torchrl.training.supervisor import EXIT_STOPPED, run_jobs
from tqc_torchrl.training.sweep_planning import Member, plan_jobs


def train_sweep(
    config: TQCConfig,
    *,
    seeds: Sequence[int] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    batch_agents: bool | None = None,
    untrusted_directory: Path | None = None,
) -> bool:
    """Train one run for each of `seeds` and each combination of the values in `sweep`. Returns whether all finished.

    The runs are subdirectories of `config.out`. Each agent has its own process, so a script must call this under
    ``if __name__ == "__main__":``. `batch_agents` forces or forbids a shared, batched update.

    >>> train_sweep(TQCConfig(out="runs/grid"), seeds=range(4), sweep={"n_step": [1, 3]})  # doctest: +SKIP
    """
    config = convert_field_types(config)
    seeds, sweep = split_seeds(config, seeds, sweep)
    with RunDirectory.reserve_new_run(config, "sweep" if sweep else "seeds") as group:
        build_trainer, members = partial(make_trainer, untrusted_directory=untrusted_directory), []
        for name, member in create_member_configs(config, seeds, sweep).items():
            if os.path.lexists(group.root / name):
                raise InputError(f"{group.path / name} already exists. Choose another directory for the group.")
            members.append(Member(name, replace(member, out=str(group.path / name)), build_trainer, is_new=True))
        manifest = {"seeds": seeds, "sweep": sweep, "explicit_keys": get_explicit_keys(config)}
        return _run_group(group, partial(group.create, config, **manifest), members, batch_agents, config.quiet)


def resume_sweep(
    run: str | Path,
    *,
    frames: int | None = None,
    device: str | None = None,
    env: str | None = None,
    batch_agents: bool | None = None,
) -> bool:
    """Continue every run of a group, including those not yet started. Returns whether all finished.

    `frames`, `device` and `env` replace the saved settings of every run.

    >>> resume_sweep("runs/grid", frames=200_000)  # doctest: +SKIP
    """

    group = RunDirectory(run)
    if "seeds" not in (manifest := group.read_manifest()):
        raise InputError(f"{group.path} holds a single run. Use resume_trainer.")
    group.validate_unlocked()
    group.read_member_names()  # Validates the manifest.
    sweep, overrides = manifest.get("sweep", {}), dict[str, Any](frames=frames, device=device, env=env)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if swept_names := sorted(overrides.keys() & sweep.keys()):
        raise InputError(f"{group.path} sweeps {swept_names[0]}, so it can be changed only for single runs.")
    config, members = convert_field_types(replace(group.read_config(), **overrides)), []
    for name, member in create_member_configs(config, manifest["seeds"], sweep).items():
        directory = RunDirectory(group.path / name)
        if is_new := not os.path.exists(directory.config_file):
            member = replace(member, device=device or resolve_resume_device(member), out=str(directory.path))
            build_trainer = partial(make_trainer, untrusted_directory=group.root, env=env)
        else:
            saved = directory.read_config()
            # The group's total is the higher one if an extension was stopped before this member's turn.
            group_total, saved_total = (resolve_config(c).collection.frames for c in (member, saved))
            total = group_total if frames is not None else max(group_total, saved_total)
            member = replace(saved, device=device or resolve_resume_device(saved), env=env or saved.env)
            new_total = None if total == saved_total else total
            build_trainer = partial(resume_trainer, directory.path, frames=new_total, device=member.device, env=env)
        members.append(Member(name, member, build_trainer, is_new))
    return _run_group(group, partial(group.reopen, config), members, batch_agents, config.quiet)


def _run_group(
    group: RunDirectory, open_group: Callable[[], None], members: list[Member], batch_agents: bool | None, quiet: bool
) -> bool:

    progress, (jobs, budget) = Progress(quiet), plan_jobs(members, batch_agents)
    try:
        if jobs:
            open_group()
        if batch_sizes := [str(len(job.agents)) for job in jobs if job.create_server]:
            progress.print_message(f"Agents per batched update: {', '.join(batch_sizes)}.")
        with isolate_process_state(threads=min(torch.get_num_threads(), budget["cores"])):
            exit_codes = run_jobs(jobs, budget, should_stop=group.is_lost)
        if group.is_lost():
            raise TrainingError(f"{group.path} was deleted, renamed or replaced during training.")
    finally:
        group.unlock()
    is_stopped = EXIT_STOPPED in exit_codes.values() or len(exit_codes) < sum(len(job.agents) for job in jobs)
    if failures := {name: code for name, code in exit_codes.items() if code not in (0, EXIT_STOPPED)}:
        names = [name + (f" (killed by signal {-code})" if code < 0 else "") for name, code in sorted(failures.items())]
        raise TrainingError(f"{len(names)} of the {len(members)} runs in {group.path} failed: {'; '.join(names)}.")
    progress.print_message(group.resume_hint if is_stopped else f"The runs are in {group.path}")
    return not is_stopped

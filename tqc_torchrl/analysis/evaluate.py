"""Evaluates a saved run's policy on new episodes, and optionally records a video."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from tqc_torchrl.analysis.statistics import compute_mean_interval
from tqc_torchrl.analysis.video import disable_software_shadows, record_video, select_tracking_camera
from tqc_torchrl.envs.evaluation import EpisodeResults, run_episodes
from tqc_torchrl.envs.factory import EnvFactory, EnvLike
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra
from tqc_torchrl.files import validate_output_file
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.persistence.policy_file import load_policy
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.runtime import derive_seed, isolate_process_state
from tqc_torchrl.training.saved_run import SavedRun, build_policy_env_factory

_CAMERA_ARGUMENTS = {"camera_id", "camera_name", "default_camera_config"}


def evaluate_run(
    run: str | Path,
    episodes: int,
    *,
    seed: int = 0,
    best: bool = False,
    video: str | Path | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    actor: TensorDictModuleBase | None = None,
    backbone: Callable[..., nn.Module] | None = None,
) -> EpisodeResults:
    """Run deterministic episodes with seeds that training did not use. `video` records the first episode.

    Pass the custom `env`, `actor` or `backbone` with which the run was trained, if any. `env_kwargs` override the
    saved ones. `run` may be a policy file: it then runs on `env` or, without that, on the env of its run directory.
    """
    path, env_kwargs, saved_run = Path(run).expanduser(), dict(env_kwargs or {}), None
    if not path.is_file():
        saved_run = SavedRun(path, "evaluate_run", env, actor=actor, backbone=backbone)
    elif best:
        raise InputError(f"best selects a policy in a run directory, but {path} is a file.")
    elif env is None:
        if not RunDirectory(path.parent).manifest_file.exists():
            raise InputError(f"A policy file does not name its env, so evaluating {path} requires --env.")
        saved_run = SavedRun(path.parent, "evaluate_run", env, actor=actor, backbone=backbone)
    if episodes < 1 or seed < 0:
        raise InputError(f"episodes must be at least 1 and seed at least 0, got {episodes} and {seed}.")
    if video is not None:
        require_extra("video", "imageio_ffmpeg")
        validate_output_file(video := Path(video).expanduser(), [".mp4"])
        if env is None or isinstance(env, str):
            env_kwargs["render_mode"] = "rgb_array"
    policy = load_policy(path, best=best, actor=actor, backbone=backbone)
    with isolate_process_state(first_seed := derive_seed(seed, "test")), ExitStack() as stack:
        if saved_run is None:
            env_factory = build_policy_env_factory(policy, env, env_kwargs, episodes)
        else:
            env_factory = saved_run.create_env_factory(episodes, **env_kwargs)
            env_kwargs = saved_run.env_kwargs | env_kwargs
        stack.callback(env_factory.close)
        _validate_actions(policy, env_factory)
        first_env, time_limit = env_factory.get_probe_env(), env_factory.time_limit
        envs = stack.enter_context(closing(env_factory.create_group()))
        if video is not None:
            _configure_rendering(env_factory, first_env, policy, env_kwargs)
            record_frame = stack.enter_context(record_video(first_env, Path(video)))
            run_episodes(envs, policy, 1, first_seed, time_limit=time_limit, before_step=record_frame)
        return run_episodes(envs, policy, episodes, first_seed, time_limit=time_limit)


def evaluate_group(run: str | Path, episodes: int, **options: Any) -> dict[str, EpisodeResults | None]:
    """Evaluate each run of a group with the same seeds. A run that has saved no policy yet maps to None."""
    results: dict[str, EpisodeResults | None] = {}
    for member in RunDirectory(run).get_members():
        has_policy = (member.best_policy if options.get("best") else member.last_policy).exists()
        results[member.path.name] = evaluate_run(member.path, episodes, **options) if has_policy else None
    if not any(results.values()):
        raise InputError(f"No run in {run} has saved a policy.")
    return results


def format_group_results(results: Mapping[str, EpisodeResults | None]) -> str:
    """Return one line per run, then the mean over the seeds of each combination of swept values."""
    lines, mean_returns = [], defaultdict(list)
    for name, result in results.items():
        lines.append(f"{name}: {'; '.join(format_results(result).splitlines()) if result else 'no policy yet'}")
        if result:
            mean_returns[name.rpartition(",")[0] or "All runs"].append(result.returns.mean())
    lines += [f"{name}: {_format_mean_return(np.array(values), 'seed')}" for name, values in mean_returns.items()]
    return "\n".join(lines)


def format_results(results: EpisodeResults) -> str:
    """Format the mean return with its 95% interval, the mean episode length, and any success rate."""
    lines = [_format_mean_return(results.returns, "episode"), f"Mean length {results.lengths.mean():,.1f} steps"]
    if results.success_rate is not None:
        lines.append(f"Success rate {results.success_rate:.0%}")
    return "\n".join(lines)


def _format_mean_return(returns: np.ndarray, unit: str) -> str:
    count = len(returns)
    interval = " (95% interval {:,.1f} to {:,.1f})".format(*compute_mean_interval(returns)) if count > 1 else ""
    return f"Mean return {returns.mean():,.1f}{interval} over {count} {unit}{'s' * (count > 1)}"


def _validate_actions(policy: Policy, env_factory: EnvFactory) -> None:
    """Refuse an env that cannot accept every action of `policy`. A custom actor does not declare its bounds."""
    box, env_box = getattr(policy.actor, "box", None), env_factory.box
    if not isinstance(box, ActionBox):
        return
    # Past actions are scaled by the env's bounds, so those must be the policy's.
    exceeds = torch.ne if policy.stack_actions else torch.gt
    if box.shape != env_box.shape or exceeds(env_box.low, box.low).any() or exceeds(box.high, env_box.high).any():
        actual, expected = (f"{list(b.shape)} in [{b.low.min():g}, {b.high.max():g}]" for b in (box, env_box))
        raise InputError(f"The policy's actions, {actual}, do not fit those of {env_factory.name}, {expected}.")


def _configure_rendering(env_factory: EnvFactory, env: Any, policy: Policy, env_kwargs: dict[str, Any]) -> None:
    # An instance belongs to the caller, and image observations may come from the same renderer.
    if env_factory.is_instance or any(field.is_image for field in policy.fields):
        return
    disable_software_shadows(env)
    if not _CAMERA_ARGUMENTS & env_kwargs.keys():
        select_tracking_camera(env)

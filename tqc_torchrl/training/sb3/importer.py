"""`import_sb3`, which validates everything before it writes the run directory."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqc_torchrl.config.schema import Bound, TQCConfig
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.config.toml_file import get_explicit_keys
from tqc_torchrl.envs.factory import EnvLike
from tqc_torchrl.errors import InputError, TQCError
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.policy_file import save_policy
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.training.collector_builder import build_env_factory
from tqc_torchrl.training.network_builder import build_loss
from tqc_torchrl.training.sb3.archive import read_model
from tqc_torchrl.training.sb3.networks import load_networks, read_architecture
from tqc_torchrl.training.sb3.normalization import find_normalization_evidence
from tqc_torchrl.training.sb3.settings import convert_settings
from tqc_torchrl.training.sb3.spaces import get_feature_indices, match_fields, validate_action_space

_logger = logging.getLogger(__name__)


def import_sb3(
    model: str | Path,
    env: EnvLike,
    out: str | Path | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    max_episode_steps: int | None = None,
    action_bounds: Sequence[Bound] = (),
    skip_normalization_check: bool = False,
) -> Path:
    """Convert the file of an sb3-contrib `TQC` model into a run directory, and return its path.

    `env` and the settings after it are as in `TQCConfig`, and must describe the env that the model was trained on.
    Nothing in the file is executed. Raises `InputError` for a model that cannot be converted exactly. Detecting
    `VecNormalize` may run the policy on `env`, unless `skip_normalization_check` is set.

    >>> load_policy(import_sb3("model.zip", "Pendulum-v1", "runs/imported")).act(observation)  # doctest: +SKIP
    """
    with _refuse_malformed_file(model):
        saved = read_model(model)
        architecture, (settings, inexact_names) = read_architecture(saved), convert_settings(saved)
    config = TQCConfig(
        preset="small",
        out=None if out is None else str(out),
        env_kwargs=dict(env_kwargs or {}),
        wrappers=wrappers,  # type: ignore[arg-type]
        max_episode_steps=max_episode_steps,
        action_bounds=action_bounds,  # type: ignore[arg-type]
        **architecture | settings,
    )
    env_config = replace(resolve_config(config).env, simulator_env_count=1)
    with isolate_process_state(seed=0), closing(build_env_factory(env_config, env, None)) as factory:
        config = replace(config, env=factory.name)
        with RunDirectory.reserve_new_run(config, "sb3") as run:
            loss = build_loss(resolve_config(config).network, factory, None, None)
            with _refuse_malformed_file(model):
                saved_order = match_fields(saved, factory)
                validate_action_space(saved, factory)
                load_networks(saved, loss, get_feature_indices(factory.fields, saved_order))
            metadata = {"frames": int(saved.get_value("num_timesteps", 0)), "alpha": float(loss.alpha)}
            policy = Policy(loss.actor_network, factory.fields, factory.action_layout, metadata=metadata)
            if not skip_normalization_check and (evidence := find_normalization_evidence(saved, factory, policy)):
                raise InputError(
                    f"{saved.path} may depend on VecNormalize, whose statistics cannot be converted: "
                    f"{evidence}. If it does not, pass --skip-normalization-check."
                )
            _write_run(run, config, loss, policy, has_env_object=not isinstance(env, str))
    if inexact_names:
        _logger.warning(
            "These settings affect only further training, and were not converted: %s.", ", ".join(inexact_names)
        )
    return run.path


def _write_run(run: RunDirectory, config: TQCConfig, loss: TQCLoss, policy: Policy, has_env_object: bool) -> None:
    manifest = {"custom_components": ["env"] * has_env_object, "explicit_keys": get_explicit_keys(config)}
    frames = policy.metadata["frames"]
    try:
        run.create(config.resolved(), **manifest, imported_from="sb3-contrib")
        run.save_checkpoint(frames, {"frames": frames, "loss": loss.state_dict(), "drop_tuner": None})
        save_policy(policy, run.last_policy)
    finally:
        run.unlock()


@contextmanager
def _refuse_malformed_file(path: str | Path) -> Iterator[None]:
    """The file's structure is not validated entry by entry: a missing or mistyped one raises one of these errors."""
    try:
        yield
    except TQCError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, StopIteration) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise InputError(f"{path} is damaged, or lacks a part of an sb3-contrib TQC model ({cause}).") from error

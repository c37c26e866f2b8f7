"""`make_trainer` and `resume_trainer`: assemble a trainer from a config and the user's own components."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.record.loggers import Logger
from torchrl.trainers import TrainerHookBase

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.config.toml_file import get_explicit_keys
from tqc_torchrl.config.validation import convert_field_types
from tqc_torchrl.envs.factory import EnvFactory, EnvLike, is_env_instance
from tqc_torchrl.errors import InputError
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.inheritance import inherit_settings
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.processes import start_resource_tracker
from tqc_torchrl.ranks import RankGroup, join_rank_group
from tqc_torchrl.runtime import derive_seed, isolate_process_state, resolve_device
from tqc_torchrl.training.assembly import LearnerWrapper, RunPlan, assemble_trainer
from tqc_torchrl.training.collector_builder import build_env_factory
from tqc_torchrl.training.distributed import split_checkpoint
from tqc_torchrl.training.env_defaults import adapt_config
from tqc_torchrl.training.loggers import validate_logger_requirements
from tqc_torchrl.training.network_builder import Critic
from tqc_torchrl.training.realtime import RealtimeTrainer
from tqc_torchrl.training.resources import choose_thread_count
from tqc_torchrl.training.trainer import CALLBACK_EVENTS, TQCTrainer

_logger = logging.getLogger(__name__)


class Components(TypedDict, total=False):
    """The user's own objects. Each replaces the one that the config describes."""

    env: EnvLike | None
    eval_env: EnvLike | None
    actor: TensorDictModuleBase | None
    critic: Critic | None
    backbone: Callable[..., nn.Module] | None
    loss: Callable[..., TQCLoss] | None
    optimizer: Callable[..., torch.optim.Optimizer] | None
    collector: BaseCollector | Callable[[TensorDictModuleBase], BaseCollector] | None
    replay_buffer: ReplayBuffer | None
    demonstrations: Any  # A TensorDict, a dict of arrays, a list of episodes or a MinariDataset.
    hooks: Sequence[TrainerHookBase] | None
    callbacks: Sequence[object] | None
    logger: Logger | None


# These do not affect what is learned, so a run does not record them.
_OBSERVERS = {"callbacks", "logger"}
# The settings that have no effect once all the listed components are the user's, with their neutral values.
_OVERRIDDEN_SETTINGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("actor",): {"actor_norm": "none", "actor_blocks": 0},
    ("critic",): {"critic_norm": "none", "critic_blocks": 0, "critic_input_norm": False},
    ("replay_buffer",): {"recency_bias": 0.0},
    ("actor", "critic"): {"normalize_observations": False, "damp_rare_observations": False, "activation": "relu"},
}


def make_trainer(
    config: TQCConfig | None = None,
    *,
    untrusted_directory: Path | None = None,
    wrap_learner: LearnerWrapper | None = None,
    **components: Unpack[Components],
) -> TQCTrainer:
    """Return a TorchRL `Trainer` for a new run. No file is written until `train` is called.

    `components` are listed in `Components`. If `config` was read from a run directory, pass that as
    `untrusted_directory`: no file in it is imported. `wrap_learner` maps a `TQCStepper` on the CPU to a `Learner`
    that updates elsewhere, as for batched agents.

    >>> make_trainer(TQCConfig(env="Hopper-v5", frames=100_000)).train()  # doctest: +SKIP
    """
    config, custom = convert_field_types(config or TQCConfig()), _validate_components(components)
    if not custom.get("hooks"):  # Resuming must not require an empty list.
        custom.pop("hooks", None)
    config = _apply_components(inherit_settings(config), custom)
    explicit_keys, ranks = get_explicit_keys(config), join_rank_group(config.resolved().worker_timeout)
    with _isolate_construction(config, wrap_learner), ExitStack() as stack:
        factory = _build_env_factory(config, custom, untrusted_directory, ranks)
        config = adapt_config(replace(config, env=factory.name), factory, ranks.size, "actor" in custom).resolved()
        reservation = RunDirectory.reserve_new_run(config, f"seed{config.seed}")
        run = RunDirectory(ranks.broadcast(lambda: stack.enter_context(reservation).path))
        manifest = {"custom_components": sorted(custom.keys() - _OBSERVERS), "explicit_keys": explicit_keys}
        return _build_trainer(RunPlan(config, run, True, manifest, factory, custom, None, wrap_learner, ranks))


def resume_trainer(
    run: str | Path,
    *,
    frames: int | None = None,
    device: str | None = None,
    wrap_learner: LearnerWrapper | None = None,
    **components: Unpack[Components],
) -> TQCTrainer:
    """Return a trainer that continues from the run's last checkpoint, to a new total of `frames` if given.

    It requires the `components` that the run was created with. Extending a run does not restart its learning
    rate schedule.

    >>> resume_trainer("runs/hopper", frames=200_000).train()  # doctest: +SKIP
    """
    directory, custom = RunDirectory(run), _validate_components(components)
    manifest, saved = directory.read_manifest(), directory.read_single_config("resume_trainer")
    ranks = join_rank_group(saved.worker_timeout)
    checkpoint = ranks.scatter(lambda: split_checkpoint(directory.load_checkpoint(), ranks.size))
    recorded = set(manifest["custom_components"]) - _OBSERVERS
    if missing := sorted(recorded - custom.keys() - ({"demonstrations"} if checkpoint else set())):
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise InputError(f"{directory.path} was created with custom components: use resume_trainer(run, {arguments}).")
    added = custom.keys() - recorded - ({"demonstrations"} if saved.demonstrations else set())
    if checkpoint and (names := sorted(added & {"demonstrations", "optimizer", "replay_buffer"})):
        raise InputError(f"{directory.path} was created without {names[0]}=. Add it to a new run, with init_from.")
    config = replace(saved, device=device or (saved.device if wrap_learner else resolve_resume_device(saved)))
    if frames is not None:
        config = _extend_config(config, frames, checkpoint)
    if isinstance(custom.get("env"), str):
        recorded.discard("env")
    with _isolate_construction(config, wrap_learner):
        # The saved env_kwargs still describe the run, but an instance has been constructed already.
        env_config = replace(config, env_kwargs={}) if is_env_instance(custom.get("env")) else config
        factory = _build_env_factory(env_config, custom, directory.get_untrusted_directory(), ranks)
        config = adapt_config(replace(config, env=factory.name), factory, ranks.size, "actor" in custom).resolved()
        updates = {"custom_components": sorted((recorded | custom.keys()) - _OBSERVERS)}
        plan = RunPlan(config, directory, False, updates, factory, custom, checkpoint, wrap_learner, ranks)
        return _build_trainer(plan)


def _build_trainer(plan: RunPlan) -> Any:
    validate_logger_requirements(plan.config)
    return RealtimeTrainer(plan) if plan.config.realtime else assemble_trainer(plan)


def _isolate_construction(config: TQCConfig, wrap_learner: LearnerWrapper | None) -> AbstractContextManager[None]:
    sections = resolve_config(config)
    start_resource_tracker()  # Before TorchRL's storages do, with their locks.
    if not wrap_learner and resolve_device(config.device).type == "cuda":
        torch.cuda.init()  # So that its generators are saved and seeded too.
    return isolate_process_state(derive_seed(config.seed, "networks"), choose_thread_count(sections))


def _build_env_factory(
    config: TQCConfig, custom: dict[str, Any], untrusted_directory: Path | None, ranks: RankGroup
) -> EnvFactory:
    """Build the training envs' factory. An env name in `custom` is moved into the config, so the run records it."""
    env_config, env = resolve_config(config).env, custom.get("env")
    if isinstance(env, str):
        del custom["env"]
    if env_count := env_config.simulator_env_count:
        env_config = replace(env_config, simulator_env_count=math.ceil(env_count / ranks.size))
    return build_env_factory(env_config, env, untrusted_directory)


def _validate_components(components: Components) -> dict[str, Any]:
    """Return the components that are not None."""
    if unknown := sorted(components.keys() - Components.__annotations__.keys()):
        raise InputError(f"Unknown component {unknown[0]!r}; expected one of {', '.join(Components.__annotations__)}.")
    custom: dict[str, Any] = {name: value for name, value in components.items() if value is not None}
    if isinstance(custom.get("collector"), BaseCollector) and "actor" not in custom:
        raise InputError(
            "A collector instance acts with its own policy: pass that as actor=, or pass a function, "
            "collector=lambda policy: Collector(env, policy, ...)."
        )
    for name, example in (("loss", "a TQCLoss subclass"), ("optimizer", "lambda parameters: Adam(parameters)")):
        if name in custom and (isinstance(custom[name], nn.Module) or not callable(custom[name])):
            raise InputError(f"{name}= must be a factory, such as {example}; got a {type(custom[name]).__name__}.")
    for name in ("hooks", "callbacks"):
        if not isinstance(custom.get(name, ()), Sequence):
            raise InputError(f"{name}= must be a list; got a {type(custom[name]).__name__}.")
    for callback in custom.get("callbacks", ()):
        if isinstance(callback, type) or not any(hasattr(callback, event) for event in CALLBACK_EVENTS):
            raise InputError(f"A callback needs one of the methods {', '.join(CALLBACK_EVENTS)}; got {callback!r}.")
    return custom


def _apply_components(config: TQCConfig, custom: dict[str, Any]) -> TQCConfig:
    """Neutralize the settings that custom networks override, so that the saved config describes what ran."""
    if "actor" in custom and config.critic_only_keys:
        raise InputError("critic_only_keys has no effect on a custom actor: choose its in_keys instead.")
    for names, settings in _OVERRIDDEN_SETTINGS.items():
        if custom.keys() >= set(names):
            if ignored := [name for name, value in settings.items() if getattr(config, name) not in (None, value)]:
                _logger.warning("%s does not apply to a custom %s.", " and ".join(ignored), " and ".join(names))
            config = replace(config, **settings)
    return config


def _extend_config(config: TQCConfig, frames: int, checkpoint: dict[str, Any] | None) -> TQCConfig:
    extended = convert_field_types(replace(config, frames=frames))
    if not checkpoint:
        return extended
    if resolve_config(extended).collection.frames < min(checkpoint["frames"], resolve_config(config).collection.frames):
        raise InputError(f"The run is at frame {checkpoint['frames']:,} already; frames is the new total.")
    if extended.frames != config.frames and (config.schedule != "constant" or config.init_policy):
        extended = replace(extended, schedule_frames=config.schedule_frames or config.frames)
    last_return = (checkpoint["metrics"]["rows"] or [{}])[-1].get("eval_return")
    if None not in (last_return, config.target_return) and last_return >= config.target_return:
        extended = replace(extended, target_return=None)  # Otherwise the run would stop again at once.
    return extended


def resolve_resume_device(config: TQCConfig) -> str:
    try:
        resolve_device(config.device)
    except InputError:
        _logger.warning("This machine has no %s, so the run continues on %s.", config.device, resolve_device("auto"))
        return "auto"
    return config.device

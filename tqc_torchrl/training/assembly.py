"""Calls each builder with its config section, and connects the results into a trainer."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tqc_torchrl.collectors.distributed import JoinedRolloutSource
from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import RunConfig, resolve_config
from tqc_torchrl.envs.factory import EnvFactory, is_env_instance
from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.errors import InputError
from tqc_torchrl.interfaces import Learner, RolloutSource
from tqc_torchrl.learner.distributed import DistributedLearner
from tqc_torchrl.learner.drop_tuner import DropTuner
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.ranks import RankGroup
from tqc_torchrl.replay.sharding import ReplayShard
from tqc_torchrl.runtime import derive_seed, isolate_process_state, resolve_device
from tqc_torchrl.training.collector_builder import build_env_factory, build_rollout_source
from tqc_torchrl.training.distributed import divide_config, get_rank_seed
from tqc_torchrl.training.evaluation import Evaluator
from tqc_torchrl.training.fine_tuning import RunInitializer
from tqc_torchrl.training.learner_builder import build_learner
from tqc_torchrl.training.network_builder import build_loss, load_init_policy
from tqc_torchrl.training.replay_builder import build_replay
from tqc_torchrl.training.resources import validate_memory
from tqc_torchrl.training.trainer import TQCTrainer

_logger = logging.getLogger(__name__)

LearnerWrapper = Callable[[Any], Learner]


@dataclass(frozen=True)
class RunPlan:
    """A validated run. `config` is resolved, `custom` holds the user's components, and `manifest` goes to run.json."""

    config: TQCConfig
    run: RunDirectory
    is_new: bool
    manifest: dict[str, Any]
    factory: EnvFactory
    custom: dict[str, Any]
    checkpoint: dict[str, Any] | None
    wrap_learner: LearnerWrapper | None
    ranks: RankGroup


def assemble_trainer(
    plan: RunPlan, stream: RolloutSource | None = None, trainer_class: type[TQCTrainer] = TQCTrainer
) -> TQCTrainer:
    """`stream` replaces the collector, if the env runs in another process."""
    config, run, factory, custom = plan.config, plan.run, plan.factory, plan.custom
    checkpoint, wrap_learner, ranks = plan.checkpoint, plan.wrap_learner, plan.ranks
    sections, seed = divide_config(resolve_config(config), ranks, custom), get_rank_seed(config.seed, ranks)
    device = resolve_device("cpu" if wrap_learner else config.device)
    with isolate_process_state(derive_seed(config.seed, "networks")), ExitStack() as cleanup:
        cleanup.callback(factory.close)
        validate_memory(sections, factory.fields, factory.box.size, device)
        networks = {name: custom.get(name) for name in ("actor", "critic", "backbone", "loss")}
        loss = build_loss(sections.network, factory, **networks)
        if config.init_policy and not checkpoint:
            load_init_policy(sections.network, loss, factory)
        initializer = RunInitializer(config, factory, custom, ranks) if config.init_from and not checkpoint else None
        if initializer:
            initializer.load_networks(loss)
        if ranks.size > 1:  # Custom networks may have been initialized differently.
            loss.load_state_dict(ranks.broadcast(loss.state_dict))
        acting_actor, evaluation_actor = (copy.deepcopy(loss.actor_network).cpu().eval() for _ in range(2))
        loss.to(device)
        frames_before = checkpoint["frames"] if checkpoint else 0
        source: Any = stream
        if source is None:
            collector = custom.get("collector")
            source = build_rollout_source(sections.collection, factory, acting_actor, seed, frames_before, collector)
        cleanup.callback(source.close)
        replay = build_replay(
            sections.replay,
            factory,
            env_count=source.env_count,
            # The last rollout may overshoot.
            max_frames=sections.collection.frames + sections.collection.frames_per_batch + source.env_count,
            device=device,
            directory=run.replay.with_name(f"replay-{ranks.rank}") if ranks.rank else run.replay,
            buffer=custom.get("replay_buffer"),
            demonstrations=custom.get("demonstrations", config.demonstrations),
            observe=loss.observe,
            saved_state=checkpoint and checkpoint["replay"],
            inherited_demonstration_count=initializer.demonstration_count if initializer else 0,
        )
        cleanup.callback(replay.close)
        if initializer:
            initializer.load_replay(replay)
        if config.pretrain_updates and not (checkpoint or config.init_replay or len(replay)):
            raise InputError("pretrain_updates requires stored transitions: set demonstrations or init_replay.")
        learner: Any = build_learner(
            sections.learner, loss, replay, derive_seed(seed, "learner"), custom.get("optimizer")
        )
        if initializer:
            initializer.restore_targets(loss)
        if ranks.size > 1:
            source = JoinedRolloutSource(source)
            replay = ReplayShard(replay, ranks)
            learner = DistributedLearner(learner)
        drop_tuner = None
        if config.auto_drop:
            target_bias, rate = sections.learner.target_bias, sections.learner.drop_rate
            drop_tuner = DropTuner(loss, target_bias=target_bias, n_step=sections.replay.n_step, rate=rate)
        trainer = trainer_class(
            config=config,
            sections=sections,
            run=run,
            open_run=partial(run.create if plan.is_new else run.reopen, config, **plan.manifest),
            rollout_source=source,
            replay=replay,
            learner=wrap_learner(learner) if wrap_learner else learner,
            policy=Policy(evaluation_actor, factory.fields, factory.action_layout, factory.frame_stack),
            evaluator=_build_evaluator(sections, factory, source, custom) if config.eval_episodes else None,
            drop_tuner=drop_tuner,
            logger=custom.get("logger"),
            callbacks=[*custom.get("callbacks", ()), *filter(None, [initializer])],
            ranks=ranks,
        )
        for index, hook in enumerate(custom.get("hooks", ())):
            hook.register(trainer, f"hook_{index}")
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        cleanup.pop_all()
    trainer.lifecycle.resources.append(factory)  # It may still hold the env that relabels goals.
    return trainer


def _build_evaluator(
    sections: RunConfig, factory: EnvFactory, source: RolloutSource, custom: dict[str, Any]
) -> Evaluator:
    envs: EnvGroup | None
    config, eval_env = sections.evaluation, custom.get("eval_env")
    training_envs = source.envs
    is_single_instance = factory.is_instance or factory.is_simulator
    if eval_env is not None and (eval_env is not custom.get("env") or not factory.is_instance):
        env_config = replace(sections.env, env_kwargs={}) if is_env_instance(eval_env) else sections.env
        training_factory, factory = factory, build_env_factory(env_config, eval_env, None)
        envs, uses_training_envs = factory.create_group(), factory.shares_env_with(training_factory)
    elif sections.collection.realtime:
        envs, uses_training_envs = None, True
    elif is_single_instance or (training_envs and not config.eval_every and sections.collection.num_envs == 1):
        envs, uses_training_envs = training_envs or factory.create_group(), True
    else:
        try:
            envs, uses_training_envs = factory.create_group(), False
        except Exception as error:  # An env that owns a device may raise anything when it is opened twice.
            if training_envs is None:
                raise
            _logger.warning("A second instance of %s could not be created for evaluation: %s", factory.name, error)
            envs, uses_training_envs = training_envs, True
    seed = derive_seed(sections.runtime.seed, "evaluation")
    return Evaluator(envs, config.eval_episodes, seed, factory.time_limit, uses_training_envs)

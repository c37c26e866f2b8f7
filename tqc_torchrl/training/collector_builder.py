"""Builds the env factory and the rollout source from their config sections."""

import copy
import math
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from tensordict import unravel_key
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import BaseCollector, Collector, MultiCollector

from tqc_torchrl.collectors.device import DeviceCollector
from tqc_torchrl.collectors.direct import DirectCollector
from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.collectors.process_worker import ProcessWorker
from tqc_torchrl.collectors.source import CollectorSource
from tqc_torchrl.collectors.workers import WorkerCollector
from tqc_torchrl.config.sections import CollectionConfig, EnvConfig
from tqc_torchrl.envs.factory import EnvFactory, EnvLike
from tqc_torchrl.envs.simulators.group import SimulatorGroup
from tqc_torchrl.envs.simulators.loading import BatchRequest
from tqc_torchrl.envs.torchrl_envs import TorchRLGroup
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra
from tqc_torchrl.runtime import derive_seed, get_available_memory, resolve_device

_MIN_WORKER_BYTES = 200e6  # The private memory of a process that has imported torch and TorchRL.


def build_env_factory(config: EnvConfig, env: EnvLike | None, untrusted_directory: Path | None) -> EnvFactory:
    """`untrusted_directory` is the run directory that `config` was read from. The caller's `env` is trusted."""
    return EnvFactory(
        config.env if env is None else env,
        config.env_kwargs,
        max_episode_steps=config.max_episode_steps,
        frame_stack=config.frame_stack,
        stack_actions=config.stack_actions,
        observation_keys=config.observation_keys,
        wrappers=config.wrappers,
        action_bounds=config.action_bounds,
        info_keys=config.log_info_keys,
        batch_request=BatchRequest(config.simulator_env_count, config.device),
        untrusted_directory=untrusted_directory,
        trusted_modules=[env.rpartition(":")[0]] if isinstance(env, str) and ":" in env else [],
    )


def build_rollout_source(
    config: CollectionConfig,
    factory: EnvFactory,
    actor: TensorDictModuleBase,
    seed: int,
    frames_before: int,
    collector: Any,
) -> CollectorSource | DeviceCollector:
    """`actor` is a host copy for acting, `seed` is the run's, and `collector` is the user's instance or function."""
    seed, fields = derive_seed(seed, "collection", frames_before), factory.fields
    env_keys = {field.key: unravel_key(field.path) for field in fields if factory.is_torchrl}
    in_keys = [env_keys.get(key, key) for key in actor.in_keys]
    policy = ExplorationPolicy(
        actor,
        copy.deepcopy(factory.box),
        config.noise_correlation,
        seed,
        in_keys,
        config.noise_scales,
        config.warm_up_correlation,
    )
    if collector is not None:
        return _adapt_custom_collector(collector, policy, factory)

    factory.validate_env_count(config.num_envs)
    settings = {
        "frames_per_batch": config.frames_per_batch,
        "total_frames": config.frames - frames_before,
        "seed": seed,
    }
    if config.workers and (factory.is_simulator or (factory.env_count > 1 and config.num_envs > 1)):
        raise InputError(f"{factory.name} is already a batch of {factory.env_count}, so use collector='direct'.")
    if config.workers:
        return CollectorSource(_build_worker_collector(config, factory, policy, settings), policy, fields)
    envs = factory.create_group(config.num_envs)
    if isinstance(envs, SimulatorGroup):
        return DeviceCollector(envs, policy, **settings)
    if not (isinstance(envs, TorchRLGroup) and (envs.env.device or torch.device("cpu")).type != "cpu"):
        return CollectorSource(DirectCollector(envs, policy, **settings), policy, fields, envs)
    # The policy moves to the env's device, so that the batches never visit the host.
    envs.env.set_seed(seed)
    collector = Collector(
        envs.env,
        policy.to(envs.env.device),
        frames_per_batch=math.ceil(config.frames_per_batch / envs.env_count) * envs.env_count,
        trust_policy=True,
        auto_register_policy_transforms=False,
    )
    return CollectorSource(collector, policy, fields, envs, factory.info_keys)


def _adapt_custom_collector(collector: Any, policy: ExplorationPolicy, factory: EnvFactory) -> CollectorSource:
    if factory.stacks_in_group:
        raise InputError("frame_stack and stack_actions do not reach the env of collector=: give it CatFrames.")
    collector = collector if isinstance(collector, BaseCollector) or not callable(collector) else collector(policy)
    if not isinstance(collector, BaseCollector):
        raise InputError(f"collector= must be or return a TorchRL collector; got {type(collector).__name__}.")
    with ExitStack() as on_failure:
        on_failure.callback(collector.shutdown)
        if isinstance(collector, MultiCollector):
            # Without an update, its finalizer starts a queue's thread at interpreter exit, which deadlocks.
            collector.update_policy_weights_()
        if policy.recurrent_state is not None:
            if not getattr(collector, "track_traj_ids", True):
                raise InputError("recurrent finds episode starts by trajectory id: set track_traj_ids=True.")
            policy.recurrent_state.reset()  # The collector's constructor has called the policy once.
        source = CollectorSource(collector, policy, factory.fields, info_keys=factory.info_keys)
        on_failure.pop_all()
    return source


def _build_worker_collector(
    config: CollectionConfig, factory: EnvFactory, policy: ExplorationPolicy, settings: dict[str, int]
) -> WorkerCollector:
    worker_count = config.workers or 1
    devices = list(islice(cycle(config.collector_devices or ["cpu"]), worker_count))
    start_worker: Any = ProcessWorker
    if config.collector == "ray":
        require_extra("ray", "ray")
        from tqc_torchrl.collectors.ray_worker import RayWorker, connect_to_ray

        connect_to_ray(config.ray_address)
        # Ray shows each worker only the GPU that it reserved.
        start_worker, devices = partial(RayWorker, worker_count=worker_count), [name.split(":")[0] for name in devices]
    else:
        devices = [str(resolve_device(name)) for name in devices]
        if (required_bytes := worker_count * _MIN_WORKER_BYTES) > (available_bytes := get_available_memory()):
            raise InputError(
                f"{worker_count} worker processes need at least {required_bytes / 1e9:.1f} GB, but only "
                f"{available_bytes / 1e9:.1f} GB is available. Lower workers; each can step several envs."
            )
    return WorkerCollector(
        factory,
        policy,
        start_worker,
        devices=devices,
        envs_per_worker=config.num_envs // worker_count,
        asynchronous=config.asynchronous,
        timeout=config.worker_timeout,
        host_workers=1 if config.collector == "ray" else worker_count,
        **settings,
    )

"""The resolved configuration: one frozen section per builder. None means only "disabled" here."""

import math
from dataclasses import dataclass, fields
from typing import Any

from tqc_torchrl.config.schema import Bound, BufferStorage, CollectorType, Schedule, TQCConfig
from tqc_torchrl.layer_options import Activation, ActorNorm, CriticNorm

# An initialized actor that followed untrained critics would lose its policy at once.
_MAX_CRITIC_ONLY_UPDATES = 5_000


@dataclass(frozen=True)
class EnvConfig:
    env: str
    env_kwargs: dict[str, Any]
    wrappers: tuple[str, ...]
    max_episode_steps: int | None
    frame_stack: int
    stack_actions: bool
    observation_keys: tuple[str, ...]
    action_bounds: tuple[Bound, ...]
    log_info_keys: tuple[str, ...]
    # A simulator is constructed with these two. None leaves its env count to the simulator.
    simulator_env_count: int | None
    device: str


@dataclass(frozen=True)
class NetworkConfig:
    """The networks and the loss. `initial_alpha` is None only if `init_policy` or `init_from` supplies it."""

    num_critics: int
    num_quantiles: int
    drop_per_critic: float
    critic_hidden: tuple[int, ...]
    actor_hidden: tuple[int, ...]
    critic_blocks: int
    actor_blocks: int
    critic_input_norm: bool
    activation: Activation
    critic_norm: CriticNorm
    actor_norm: ActorNorm
    critic_only_keys: tuple[str, ...]
    normalize_observations: bool
    damp_rare_observations: bool
    normalize_rewards: bool
    recurrent: str
    recurrent_size: int
    init_policy: str | None
    gamma: float
    huber_threshold: float
    initial_alpha: float | None
    fixed_alpha: bool
    target_entropy: float | None
    entropy_per_dimension: float


@dataclass(frozen=True)
class LearnerConfig:
    learning_rate: float
    actor_learning_rate: float
    schedule: Schedule
    schedule_frames: int
    max_grad_norm: float | None
    weight_decay: float
    project_weights: bool
    batch_size: int
    target_rate: float
    policy_delay: int
    critic_only_updates: int
    pretrain_updates: int
    updates_per_frame: float
    random_frames: int
    auto_drop: bool
    target_bias: float
    drop_rate: float
    compile: bool
    cuda_graph: bool
    tf32: bool
    mixed_precision: bool


@dataclass(frozen=True)
class CollectionConfig:
    frames: int
    warm_up_frames: int
    warm_up_correlation: float
    noise_correlation: float
    noise_scales: tuple[float, ...]
    frames_per_batch: int
    num_envs: int
    collector: CollectorType
    workers: int | None
    collector_devices: tuple[str, ...]
    asynchronous: bool
    realtime: bool
    worker_timeout: float
    ray_address: str


@dataclass(frozen=True)
class ReplayConfig:
    buffer_size: int
    buffer_storage: BufferStorage
    batch_size: int
    prioritized: bool
    recency_bias: float
    n_step: int
    gamma: float
    recurrent: str
    sequence_length: int
    burn_in: int
    hindsight: bool
    random_goal_fraction: float
    demonstrations: str | None
    demonstration_ratio: float | None
    init_replay: bool


@dataclass(frozen=True)
class EvaluationConfig:
    eval_every: int
    eval_episodes: int
    average_policy: bool
    target_return: float | None


@dataclass(frozen=True)
class RuntimeConfig:
    seed: int
    device: str
    threads: int | None
    checkpoint_minutes: float
    tensorboard: bool
    wandb: str | None
    mlflow: str | None
    quiet: bool


@dataclass(frozen=True)
class RunConfig:
    env: EnvConfig
    network: NetworkConfig
    learner: LearnerConfig
    collection: CollectionConfig
    replay: ReplayConfig
    evaluation: EvaluationConfig
    runtime: RuntimeConfig


def resolve_config(config: TQCConfig) -> RunConfig:
    """Fill in the preset, validate, compute the derived values, and split the result into sections."""
    values: dict[str, Any] = vars(config.resolved()).copy()
    values["actor_learning_rate"] = values["actor_learning_rate"] or values["learning_rate"]
    values["schedule_frames"] = values["schedule_frames"] or values["frames"]
    values["updates_per_frame"] = values["updates_per_frame"] or values["updates_per_step"] / values["num_envs"]
    is_batch_requested = values["num_envs"] > 1 and values["collector"] == "direct"
    values["simulator_env_count"] = values["num_envs"] if is_batch_requested else None
    # An initialized actor acts during the warm-up, and is trained in at least half of the updates.
    update_count = max(0, values["schedule_frames"] - values["random_frames"]) * values["updates_per_frame"]
    critic_only_updates = min(_MAX_CRITIC_ONLY_UPDATES, math.floor((update_count + values["pretrain_updates"]) / 2))
    values["critic_only_updates"] = critic_only_updates if values["init_policy"] else 0
    has_trained_actor = values["init_policy"] or values["init_from"] or values["pretrain_updates"]
    values["warm_up_frames"] = 0 if has_trained_actor else values["random_frames"]
    section_types: dict[str, Any] = {section.name: section.type for section in fields(RunConfig)}
    return RunConfig(
        **{name: cls(**{f.name: values[f.name] for f in fields(cls)}) for name, cls in section_types.items()}
    )

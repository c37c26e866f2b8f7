"""The flat run configuration. Its fields are also the command-line flags and the TOML keys."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tqc_torchrl import defaults
from tqc_torchrl.config.presets import get_preset_values
from tqc_torchrl.config.tracking import make_sqlite_uri_absolute
from tqc_torchrl.config.validation import convert_field_types, validate_config
from tqc_torchrl.layer_options import Activation, ActorNorm, CriticNorm

Schedule = Literal["constant", "linear", "cosine"]
CollectorType = Literal["direct", "process", "ray"]
BufferStorage = Literal["device", "memory", "disk"]
Bound = float | tuple[float, ...]


@dataclass(frozen=True)
class TQCConfig:
    """Train TQC. A setting that defaults to None takes the preset's value, or is disabled."""

    env: str = "HalfCheetah-v5"
    """A Gymnasium id, my_module:MyEnv-v0 (imports the module), my_module:function, mjlab/Task or playground/Task."""
    preset: Literal["fast", "large", "small", "paper", "parallel"] = "fast"
    """fast: sample-efficient. large: residual, for a GPU. small, paper: plain TQC. parallel: for 1,000+ envs."""
    frames: int | None = None
    """Total env steps, summed over all envs."""
    seed: int = 0
    """The seed of every random stream."""
    device: str = "auto"
    """The learner's device: cpu, cuda, cuda:1, or auto for the GPU if there is one."""
    out: str | None = None
    """The run directory. By default, a new directory in runs/."""

    # Environment.
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the env, as name=value."""
    wrappers: tuple[str, ...] = ()
    """Gymnasium wrappers, innermost first, as module:Class or 'module:Class(name=value)'."""
    max_episode_steps: int | None = None
    """The time limit of an episode. By default, the env's own."""
    frame_stack: int = 1
    """The number of consecutive observations that the networks receive."""
    stack_actions: bool = False
    """Also give the networks the frame_stack latest actions."""
    observation_keys: tuple[str, ...] = ()
    """Use only these keys of a nested observation, such as arm/joints. By default, all keys."""
    critic_only_keys: tuple[str, ...] | None = None
    """Observation keys that the critics receive and the actor does not. By default, a simulator's privileged groups."""
    action_bounds: tuple[Bound, ...] = ()
    """LOW HIGH: bound or narrow the actions. Each is one number, or one per dimension, such as -1,-2 1,2.
    By default, the env's bounds."""

    # Networks.
    num_critics: int | None = None
    """N, the number of critics in the ensemble."""
    num_quantiles: int = defaults.NUM_QUANTILES
    """M, the number of atoms per critic."""
    drop_per_critic: float | None = None
    """d: the target drops the d * num_critics largest atoms. small and paper use the paper's value for the task."""
    auto_drop: bool | None = None
    """Tune d from the critics' bias against recent returns. A preset's tuning is off if you set drop_per_critic."""
    target_bias: float | None = None
    """The bias that auto_drop aims at, as a fraction of the mean absolute return. Negative is pessimistic."""
    drop_rate: float | None = None
    """The largest change that auto_drop makes to d per 1,000 frames."""
    critic_hidden: tuple[int, ...] | None = None
    """The hidden layer sizes of each critic."""
    actor_hidden: tuple[int, ...] | None = None
    """The hidden layer sizes of the actor."""
    critic_blocks: int | None = None
    """Residual blocks after each critic's hidden layers. Each has layers of 4 and 1 times the last hidden size."""
    actor_blocks: int | None = None
    """Residual blocks after the actor's hidden layers."""
    critic_input_norm: bool | None = None
    """Batch-normalize the critics' inputs. A preset leaves it off with images or recurrent."""
    activation: Activation = "relu"
    """The activation function of the hidden layers."""
    critic_norm: CriticNorm | None = None
    """The normalization before each activation in the critics. floored_batch bounds the variance from below."""
    actor_norm: ActorNorm | None = None
    """The normalization before each activation in the actor."""
    project_weights: bool | None = None
    """Rescale the incoming weights of each normalized hidden unit to norm 1 after every update."""
    normalize_observations: bool | None = None
    """Standardize observations by their running statistics, inside the policy."""
    damp_rare_observations: bool | None = None
    """When standardizing, do not amplify sparse features such as contact forces."""
    normalize_rewards: bool | None = None
    """Divide rewards by the running scale of the return. Alpha and huber_threshold are then in that unit."""
    recurrent: Literal["none", "gru"] = "none"
    """gru: the actor and the critics also read a GRU's summary of the episode's earlier observations and actions."""
    recurrent_size: int = defaults.RECURRENT_SIZE
    """The size of the GRU's state."""
    init_policy: str | None = None
    """A run directory or policy file that initializes the actor."""
    init_from: str | None = None
    """A run to fine-tune. It supplies the actor, critics, normalizers, alpha and the settings of the networks."""
    init_replay: bool = False
    """Also start with the replay buffer of init_from."""

    # Optimization.
    learning_rate: float | None = None
    """Adam's initial learning rate."""
    actor_learning_rate: float | None = None
    """The actor's initial learning rate. By default, learning_rate."""
    schedule: Schedule | None = None
    """How the learning rates decay to a tenth of their initial value."""
    schedule_frames: int | None = None
    """The frame at which the decay ends. Extending a run keeps its original value. By default, frames."""
    max_grad_norm: float | None = None
    """Clip the global gradient norm to this value. By default, no clipping."""
    weight_decay: float = 0.0
    """Decoupled weight decay, as in AdamW."""
    batch_size: int | None = None
    """Transitions per update."""
    gamma: float = defaults.GAMMA
    """The discount factor."""
    target_rate: float | None = None
    """The Polyak coefficient (tau) of the target critics."""
    huber_threshold: float | None = None
    """The TD error up to which the quantile Huber loss is quadratic."""
    initial_alpha: float | None = None
    """The initial entropy temperature. init_policy and init_from replace the preset's value with their own."""
    fixed_alpha: bool = False
    """Keep alpha at initial_alpha."""
    target_entropy: float | None = None
    """The entropy target on the +-1 action box. By default, entropy_per_dimension times the action size."""
    entropy_per_dimension: float | None = None
    """The entropy target per action dimension."""
    updates_per_frame: float | None = None
    """The update-to-data ratio."""
    updates_per_step: float | None = None
    """Updates per step of all envs together, whatever num_envs is. An alternative to updates_per_frame."""
    policy_delay: int | None = None
    """Train the actor on every n-th update."""

    # Collection.
    random_frames: int | None = None
    """Warm-up frames with uniformly random actions, before the first update."""
    warm_up_correlation: float | None = None
    """The least autocorrelation of the warm-up's actions, in [0, 1). A preset's is for 1 or 2 action dimensions."""
    noise_correlation: float = 0.0
    """The autocorrelation of the exploration noise between steps, in [0, 1)."""
    noise_scales: tuple[float, ...] | None = None
    """LOW HIGH: the envs multiply the policy's standard deviation by factors evenly spaced over this range."""
    frames_per_batch: int | None = None
    """Frames per rollout, rounded up to a multiple of the number of envs. Updates run between rollouts."""
    num_envs: int | None = None
    """The number of training envs."""
    collector: CollectorType = "direct"
    """Where the envs run: in this process, in worker processes, or on a running Ray cluster."""
    workers: int | None = None
    """The number of workers that share the envs. By default one per collector device, else one per env."""
    collector_devices: tuple[str, ...] = ()
    """The devices on which workers run the policy, assigned round-robin. By default the CPU."""
    asynchronous: bool = False
    """Let workers collect while the learner updates. Such a run is not reproducible."""
    realtime: bool = False
    """Run the learner in another process, so that the env never waits. updates_per_frame is then an upper limit."""
    worker_timeout: float = 300.0
    """Seconds that a worker may spend on one rollout before the run is stopped."""
    ray_address: str = "auto"
    """The address of the Ray cluster."""

    # Replay.
    buffer_size: int | None = None
    """The replay capacity in transitions, summed over all envs."""
    buffer_storage: BufferStorage = "device"
    """On the learner's device, in main memory, or memory-mapped in the run directory."""
    prioritized: bool = False
    """Sample transitions in proportion to their TD error."""
    recency_bias: float | None = None
    """Sample transitions in proportion to their position in time order to this power; 0 is uniform."""
    n_step: int | None = None
    """The number of rewards summed in each target."""
    sequence_length: int = defaults.SEQUENCE_LENGTH
    """With recurrent, the steps through which the GRU is trained. Set it to about twice the longest delay."""
    burn_in: int = defaults.BURN_IN
    """With recurrent, the steps before each sequence that only initialize the GRU's state."""
    hindsight: bool = False
    """Relabel goals, for envs with achieved_goal, desired_goal and compute_reward."""
    random_goal_fraction: float | None = None
    """With hindsight, the fraction of relabeled goals that come from any episode rather than later in the same one."""
    demonstrations: str | None = None
    """Transitions to keep in replay: an .npz file, a saved TensorDict, or minari:DATASET_ID for a local dataset."""
    demonstration_ratio: float | None = None
    """The fraction of each batch that is drawn from the demonstrations. By default, their fraction of the replay."""
    pretrain_updates: int = 0
    """Updates on the stored transitions before the first env step. The actor then acts during the warm-up."""

    # Evaluation and logging.
    eval_every: int | None = None
    """Frames between evaluations; 0 evaluates only at the end."""
    eval_episodes: int = 10
    """Episodes per evaluation; 0 disables evaluation."""
    average_policy: bool | None = None
    """Evaluate and save an exponential moving average of the actor's weights."""
    target_return: float | None = None
    """Stop at the first evaluation that reaches this mean return."""
    checkpoint_minutes: float = 5.0
    """Minutes between checkpoints. One is also written whenever training ends."""
    tensorboard: bool = False
    """Log the settings and metrics to TensorBoard, in the run directory."""
    wandb: str | None = None
    """Log the settings and metrics to this Weights & Biases PROJECT or ENTITY/PROJECT."""
    mlflow: str | None = None
    """Log the settings and metrics to this MLflow URI, such as sqlite:///mlflow.db; auto reads MLFLOW_TRACKING_URI."""
    log_info_keys: tuple[str, ...] = ()
    """Keys of the training envs' info to log: their mean over all steps, and over the last steps of episodes."""
    quiet: bool = False
    """Print no progress."""

    # Performance.
    compile: bool = True
    """Compile the update with torch.compile."""
    cuda_graph: bool = True
    """Capture the update as a CUDA graph."""
    tf32: bool = True
    """Use TF32 matrix products on CUDA."""
    mixed_precision: bool | None = None
    """Use bfloat16 matrix products. Weights, statistics and the quantile loss stay in float32."""
    threads: int | None = None
    """CPU threads for torch. By default torch's setting, minus one per asynchronous worker."""

    def resolved(self) -> "TQCConfig":
        """Return this config with the preset's values filled in. Raises `InputError` for invalid settings."""
        config = convert_field_types(self)
        preset = get_preset_values(config)
        config = replace(config, **{name: value for name, value in preset.items() if getattr(config, name) is None})
        if config.collector != "direct":
            workers = len(config.collector_devices) or config.num_envs if config.workers is None else config.workers
            config = replace(config, workers=workers, num_envs=workers if config.num_envs == 1 else config.num_envs)
        validate_config(config)
        return convert_field_types(replace(config, mlflow=make_sqlite_uri_absolute(config.mlflow)))

"""Each library's TQC with the settings of a case.

A contender trains, and calls `timer.record_round(frames)` after each round of updates until that returns True.
It then returns a function that runs one more round of updates, sampling included, and returns their number.
The imports are inside the functions, because they count toward the time to the first update.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from cases import ACTOR_HIDDEN, DROP_PER_CRITIC, FRAMES_PER_ROUND, RANDOM_FRAMES, Case

RunUpdates = Callable[[], int]
_BUFFER_SIZE = 1_000_000
_IMAGE_BUFFER_SIZE = 50_000


class Timer(Protocol):
    def record_round(self, frames: int) -> bool: ...


def _get_buffer_size(case: Case) -> int:
    return case.prefilled_rows or (_IMAGE_BUFFER_SIZE if case.env == "image" else _BUFFER_SIZE)


def create_trainer(case: Case, device: str, output_directory: str, **settings: Any) -> Any:
    from tqc_torchrl import TQCConfig, make_trainer

    case_settings = ("preset", "num_critics", "critic_hidden", "num_quantiles", "batch_size", "updates_per_frame")
    settings |= {name: getattr(case, name) for name in (*case_settings, "n_step", "prioritized", "hindsight")}
    config = TQCConfig(
        frames=10**9,
        device=device,
        out=output_directory,
        quiet=True,
        eval_every=0,  # The peers do not evaluate either.
        drop_per_critic=DROP_PER_CRITIC,
        auto_drop=case.preset == "fast",
        random_frames=RANDOM_FRAMES,
        buffer_size=_get_buffer_size(case),
        **settings,
    )
    return make_trainer(config, env=case.make_env)


def train_tqc(case: Case, device: str, timer: Timer, **settings: Any) -> RunUpdates:
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = create_trainer(case, device, output_directory, **settings)
        stepper, buffer = trainer.stepper, trainer.replay_buffer

        def finish_round() -> None:
            while len(buffer) < case.prefilled_rows:
                buffer.extend(buffer[: min(len(buffer), 100_000)].clone())
            if stepper.updates and timer.record_round(trainer.collected_frames):
                trainer.request_stop()

        trainer.register_op("post_steps", finish_round)
        trainer.train()
    count = FRAMES_PER_ROUND * case.updates_per_frame
    return lambda: stepper.update_from_replay(count)["alpha"].isfinite().item() * count


def step_env(case: Case, device: str, timer: Timer) -> None:
    """A bare `env.step` loop with random actions, which bounds any run on one env."""
    env, frames = case.make_env(), 0
    actions = [env.action_space.sample() for _ in range(16 * FRAMES_PER_ROUND)]
    env.reset(seed=0)
    while not timer.record_round(frames):
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        frames += len(actions)


def train_stable_baselines(case: Case, device: str, timer: Timer, *, jax: bool, onednn: bool = False) -> RunUpdates:
    import torch
    from stable_baselines3 import HerReplayBuffer

    if jax:
        from sbx import TQC
    else:
        from sb3_contrib import TQC
    torch.backends.cuda.matmul.allow_tf32 = True
    if onednn:
        use_onednn()
    env, count = case.make_env(), FRAMES_PER_ROUND * case.updates_per_frame
    networks: dict[str, Any] = {"net_arch": {"pi": list(ACTOR_HIDDEN), "qf": list(case.critic_hidden)}}
    networks |= {"n_quantiles": case.num_quantiles} | ({} if jax else {"n_critics": case.num_critics})
    if case.env == "image":
        networks |= {"share_features_extractor": True, "features_extractor_kwargs": {"features_dim": 64}}
    policy = "CnnPolicy" if case.env == "image" else "MlpPolicy" if env.observation_space.shape else "MultiInputPolicy"
    model = TQC(
        policy,
        env,
        policy_kwargs=networks,
        top_quantiles_to_drop_per_net=DROP_PER_CRITIC,
        batch_size=case.batch_size,
        buffer_size=_get_buffer_size(case),
        learning_starts=RANDOM_FRAMES,
        train_freq=FRAMES_PER_ROUND,
        gradient_steps=count,
        n_steps=case.n_step,
        replay_buffer_class=HerReplayBuffer if case.hindsight else None,
        device=device,
    )
    model.learn(RANDOM_FRAMES)
    if case.prefilled_rows:
        buffer = model.replay_buffer
        for column in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
            column.reshape(-1, RANDOM_FRAMES, column[0].size)[:] = column[:RANDOM_FRAMES].reshape(RANDOM_FRAMES, -1)
        buffer.full = True
    while not timer.record_round(model.learn(FRAMES_PER_ROUND, reset_num_timesteps=False).num_timesteps):
        pass
    return lambda: model.train(gradient_steps=count, batch_size=case.batch_size) or count


def train_torchrl(case: Case, device: str, timer: Timer, *, loss_kind: str, optimized: bool = False) -> RunUpdates:
    """A hand-written loop on TorchRL's collector and buffer, with TorchRL's loss or tqc_torchrl's."""
    import torch
    from tensordict.nn import CudaGraphModule
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.envs import DoubleToFloat, GymWrapper
    from torchrl.objectives import SoftUpdate

    torch.backends.cuda.matmul.allow_tf32 = True
    env = GymWrapper(case.make_env()).append_transform(DoubleToFloat())
    loss = _create_loss(case, env, loss_kind, device)
    is_graphed = optimized and device != "cpu"
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=optimized or None, capturable=is_graphed)
    updater = SoftUpdate(loss, tau=0.005)
    buffer = ReplayBuffer(storage=LazyTensorStorage(_get_buffer_size(case), device=device), batch_size=case.batch_size)
    compute_losses = torch.compile(loss) if optimized else loss

    def run_update(batch: Any) -> torch.Tensor:
        output = compute_losses(batch)
        optimizer.zero_grad()
        (output["loss_qvalue"] + output["loss_actor"] + output["loss_alpha"]).backward()
        optimizer.step()
        updater.step()
        return output["alpha"].detach()

    if optimized:
        use_onednn()
    step = CudaGraphModule(run_update, warmup=3) if is_graphed else run_update

    def run_updates() -> int:
        alphas = [step(buffer.sample()) for _ in range(FRAMES_PER_ROUND * case.updates_per_frame)]
        return alphas[-1].isfinite().item() * len(alphas)

    collector = Collector(
        env,
        loss.actor_network,
        frames_per_batch=FRAMES_PER_ROUND,
        init_random_frames=RANDOM_FRAMES,
        policy_device=device,
    )
    stored_keys = [
        "observation",
        "action",
        *(("next", key) for key in ("observation", "reward", "done", "terminated")),
    ]
    for batch in collector:
        buffer.extend(batch.select(*stored_keys))
        if len(buffer) > RANDOM_FRAMES and run_updates() and timer.record_round(len(buffer)):
            break
    return run_updates


def _create_loss(case: Case, env: Any, kind: str, device: str) -> Any:
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torch import nn
    from torchrl import objectives
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

    import tqc_torchrl

    observation_size, action_size = env.observation_spec["observation"].shape[0], env.action_spec.shape[0]
    if kind == "QuantileCritic":
        actor = tqc_torchrl.make_actor(observation_size, env.action_spec, hidden_sizes=ACTOR_HIDDEN)
        sizes = {
            "num_critics": case.num_critics,
            "num_quantiles": case.num_quantiles,
            "hidden_sizes": case.critic_hidden,
        }
        critic = tqc_torchrl.QuantileCritic(observation_size, env.action_spec, **sizes)
    else:
        trunk = MLP(observation_size, 2 * action_size, num_cells=list(ACTOR_HIDDEN), activation_class=nn.ReLU)
        head = TensorDictModule(nn.Sequential(trunk, NormalParamExtractor()), ["observation"], ["loc", "scale"])
        actor = ProbabilisticActor(head, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)
        network = MLP(
            observation_size + action_size,
            case.num_quantiles,
            num_cells=list(case.critic_hidden),
            activation_class=nn.ReLU,
        )
        critic = ValueOperator(network, ["observation", "action"])
    library = objectives if kind == "torchrl" else tqc_torchrl
    settings = {
        "num_qvalue_nets": case.num_critics,
        "top_quantiles_to_drop_per_net": DROP_PER_CRITIC,
        "target_entropy": -action_size,
    }
    loss = library.TQCLoss(actor.to(device), critic.to(device), **settings)
    loss.make_value_estimator(gamma=0.99, device=device)
    return loss


def use_onednn() -> None:
    """Give a peer tqc_torchrl's CPU matrix multiplication backend for the rest of the process."""
    import torch

    from tqc_torchrl.precision import use_onednn_matmul

    with use_onednn_matmul():
        precision = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = precision


CONTENDERS: dict[str, Callable[[Case, str, Timer], RunUpdates | None]] = {
    "tqc": train_tqc,
    "tqc bfloat16": partial(train_tqc, mixed_precision=True),
    "sbx": partial(train_stable_baselines, jax=True),
    "sb3": partial(train_stable_baselines, jax=False),
    "sb3 onednn": partial(train_stable_baselines, jax=False, onednn=True),
    "torchrl": partial(train_torchrl, loss_kind="torchrl"),
    "torchrl best": partial(train_torchrl, loss_kind="torchrl", optimized=True),
    "tqc loss": partial(train_torchrl, loss_kind="QuantileCritic"),
    "stock critics": partial(train_torchrl, loss_kind="stock critics"),
    "env only": step_env,
}

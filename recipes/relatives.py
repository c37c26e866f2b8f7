"""DDPG, TD3, SAC and PPO from TorchRL's losses, with the hyperparameters of their papers and of SB3.

Each is an `OptimizationStepper` that receives every collected batch from a TorchRL `Trainer`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules import MLP, AdditiveGaussianModule, ProbabilisticActor, TanhModule, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DDPGLoss, LossModule, SACLoss, SoftUpdate, TD3Loss
from torchrl.objectives.value import GAE
from torchrl.trainers.trainers import OptimizationStepper

from tqc_torchrl import RewardScale

GAMMA = 0.99
make_mlp = partial(MLP, num_cells=[256, 256], activation_class=nn.ReLU)


class OffPolicyStepper(OptimizationStepper):
    """One update per frame. `policy` collects, and `actor` is evaluated."""

    frames_per_batch, random_frames = 50, 1_000

    def __init__(self, loss: LossModule, actor: Any, policy: Any, learning_rate: float, policy_delay: int = 1) -> None:
        self.loss, self.actor, self.policy, self.policy_delay, self.updates = loss, actor, policy, policy_delay, 0
        loss.make_value_estimator(gamma=GAMMA)
        self.optimizer = torch.optim.Adam(loss.parameters(), learning_rate, fused=True)
        self.target_updater = SoftUpdate(loss, tau=0.005)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(1_000_000), batch_size=256)

    def step(self, trainer: Any, batch: TensorDictBase) -> TensorDictBase:
        self.buffer.extend(batch.reshape(-1).select("observation", "action", "next"))
        for _ in range(batch.numel() if len(self.buffer) > self.random_frames else 0):
            self.updates += 1
            if self.updates % self.policy_delay:
                step_optimizer(self.optimizer, self.loss.value_loss(self.buffer.sample())[0])
            else:
                step_optimizer(self.optimizer, sum_losses(self.loss(self.buffer.sample())))
                self.target_updater.step()
        return TensorDict()


class PPOStepper(OptimizationStepper):
    """Ten epochs per batch, with rewards normalized by the running scale of the discounted return."""

    frames_per_batch, random_frames = 2_048, 0

    def __init__(self, observation_size: int, action_spec: Bounded) -> None:
        make_small_mlp = partial(MLP, observation_size, num_cells=[64, 64], activation_class=nn.Tanh)
        backbone = nn.Sequential(
            make_small_mlp(action_spec.shape[0]), AddStateIndependentNormalScale(action_spec.shape[0])
        )
        self.actor = self.policy = make_gaussian_actor(backbone, action_spec, return_log_prob=True)
        critic = ValueOperator(make_small_mlp(1), ["observation"])
        self.advantage, self.reward_scale = GAE(gamma=GAMMA, lmbda=0.95, value_network=critic), RewardScale(GAMMA)
        settings = {"entropy_bonus": False, "critic_coeff": 0.5, "loss_critic_type": "l2", "normalize_advantage": True}
        self.loss, self.updates = ClipPPOLoss(self.actor, critic, clip_epsilon=0.2, **settings), 0
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 3e-4, eps=1e-5, fused=True)

    def step(self, trainer: Any, batch: TensorDictBase) -> TensorDictBase:
        self.reward_scale.observe(batch)
        batch = batch.copy().set(("next", "reward"), batch["next", "reward"] / self.reward_scale.value)
        buffer = ReplayBuffer(
            storage=LazyTensorStorage(batch.numel()), sampler=SamplerWithoutReplacement(), batch_size=64
        )
        with torch.no_grad():
            buffer.extend(self.advantage(batch).reshape(-1))
        for _ in range(10):
            for minibatch in buffer:
                self.updates += 1
                step_optimizer(self.optimizer, sum_losses(self.loss(minibatch)), max_grad_norm=0.5)
        return TensorDict()


def make_ddpg(observation_size: int, action_spec: Bounded) -> OffPolicyStepper:
    actor, policy = make_deterministic_actor(observation_size, action_spec)
    return OffPolicyStepper(
        DDPGLoss(actor, make_q_network(observation_size, action_spec), delay_actor=True), actor, policy, 1e-3
    )


def make_td3(observation_size: int, action_spec: Bounded) -> OffPolicyStepper:
    actor, policy = make_deterministic_actor(observation_size, action_spec)
    half_range = compute_mean_half_range(action_spec)
    smoothing = {"policy_noise": 0.2 * half_range, "noise_clip": 0.5 * half_range}
    loss = TD3Loss(
        actor, make_q_network(observation_size, action_spec), action_spec=action_spec, loss_function="l2", **smoothing
    )
    return OffPolicyStepper(loss, actor, policy, 1e-3, policy_delay=2)


def make_sac(observation_size: int, action_spec: Bounded) -> OffPolicyStepper:
    actor = make_gaussian_actor(
        nn.Sequential(make_mlp(observation_size, 2 * action_spec.shape[0]), NormalParamExtractor()), action_spec
    )
    # TorchRL measures densities in the env's units, so -dim(A) on the ±1 box needs this shift.
    entropy = float(((action_spec.high - action_spec.low) / 2).log().sum()) - action_spec.shape[0]
    loss = SACLoss(actor, make_q_network(observation_size, action_spec), target_entropy=entropy, loss_function="l2")
    return OffPolicyStepper(loss, actor, actor, 3e-4)


def make_deterministic_actor(
    observation_size: int, action_spec: Bounded
) -> tuple[TensorDictSequential, TensorDictSequential]:
    backbone = TensorDictModule(make_mlp(observation_size, action_spec.shape[0]), ["observation"], ["unsquashed"])
    actor = TensorDictSequential(backbone, TanhModule(["unsquashed"], ["action"], spec=action_spec))
    noise_std = 0.1 * compute_mean_half_range(action_spec)
    noise = AdditiveGaussianModule(action_spec, sigma_init=1.0, sigma_end=1.0, std=noise_std)
    return actor, TensorDictSequential(actor, noise)


def make_gaussian_actor(backbone: nn.Module, action_spec: Bounded, **options: Any) -> ProbabilisticActor:
    head = TensorDictModule(backbone, ["observation"], ["loc", "scale"])
    bounds = {"low": action_spec.low, "high": action_spec.high}
    return ProbabilisticActor(
        head, ["loc", "scale"], spec=action_spec, distribution_class=TanhNormal, distribution_kwargs=bounds, **options
    )


def make_q_network(observation_size: int, action_spec: Bounded) -> ValueOperator:
    return ValueOperator(make_mlp(observation_size + action_spec.shape[0], 1), ["observation", "action"])


def compute_mean_half_range(action_spec: Bounded) -> float:
    return float((action_spec.high - action_spec.low).mean() / 2)


def sum_losses(losses: TensorDictBase) -> torch.Tensor:
    return sum(value for name, value in losses.items() if name.startswith("loss_"))


def step_optimizer(optimizer: torch.optim.Optimizer, loss: torch.Tensor, max_grad_norm: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm)
    optimizer.step()


ALGORITHMS: dict[str, Callable[[int, Bounded], OffPolicyStepper | PPOStepper]] = {
    "ddpg": make_ddpg,
    "td3": make_td3,
    "sac": make_sac,
    "ppo": PPOStepper,
}

"""An env whose soft value is known in closed form, and a critic that returns that value."""

import gymnasium
import numpy as np
import torch
from torch import nn
from torchrl.modules import ValueOperator
from toy_envs import make_box

from tqc_torchrl import TQCLoss, functional, make_actor

GAMMA, ALPHA, MEAN, LOG_STD, NOISE_STD, ATOM_COUNT = 0.9, 0.5, 0.3, -1.0, 0.3, 25
LOW, HIGH = 2.0, 6.0


class Drift(gymnasium.Env):
    """x' = x / 2, and the reward is 1 + x + u0 - u1 / 2 + noise, with u the action on the ±1 box.

    Each step terminates with probability `hazard`. The env itself truncates after `limit` steps.
    """

    action_space, observation_space = make_box(LOW, HIGH, 2), make_box(-np.inf, np.inf, 1)

    def __init__(self, hazard=0.0, limit=None, scale=1.0):
        self.hazard, self.limit, self.scale = hazard, limit, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.step_count = self.np_random.uniform(-4, 4), 0
        return np.float32([self.x]), {}

    def step(self, action):
        unit_action = (action - (HIGH + LOW) / 2) / ((HIGH - LOW) / 2)
        reward = 1 + self.x + unit_action[0] - unit_action[1] / 2 + NOISE_STD * self.sample_noise()
        self.x, self.step_count = self.x / 2, self.step_count + 1
        terminated = self.np_random.random() < self.hazard
        return np.float32([self.x]), self.scale * reward, terminated, self.step_count == self.limit, {}

    def sample_noise(self):
        return self.np_random.normal()


class OpaqueDrift(Drift):
    """Samples its noise from a generator that snapshots cannot reach."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.sample_noise = lambda rng=np.random.default_rng(0): rng.normal()  # noqa: B008


gymnasium.register("Drift-v0", Drift, max_episode_steps=12)


class ExactAtoms(nn.Module):
    """Normal quantiles with the true mean and variance, plus injected errors: a `shift`, a `slope` and a sine."""

    def __init__(self, shift, slope, hazard, n_step, amplitude):
        super().__init__()
        self.errors = nn.Parameter(torch.tensor([shift, slope, amplitude]))
        noise = torch.randn(200_000, 2, generator=torch.Generator().manual_seed(0))
        unit_action, log_prob = functional.squashed_gaussian(torch.tensor(MEAN), torch.tensor(LOG_STD), noise)
        reward, bonus, self.discount = (
            1 + unit_action[:, 0] - unit_action[:, 1] / 2,
            -ALPHA * log_prob,
            GAMMA * (1 - hazard),
        )
        n_step_discount = self.discount**n_step
        self.future_value = float(
            reward.mean() * self.discount / (1 - self.discount) + bonus.mean() * n_step_discount / (1 - n_step_discount)
        )
        self.std = float(NOISE_STD**2 + ((reward + bonus).var() + NOISE_STD**2) * GAMMA**2 / (1 - GAMMA**2)) ** 0.5

    def forward(self, observation, action):
        unit_action, (shift, slope, amplitude) = (action - (HIGH + LOW) / 2) / ((HIGH - LOW) / 2), self.errors
        value = (
            1
            + observation / (1 - self.discount / 2)
            + unit_action[..., :1]
            - unit_action[..., 1:] / 2
            + self.future_value
        )
        value = (
            value
            + shift
            + slope * (unit_action[..., 1:] - np.tanh(MEAN))
            + amplitude * (40 * unit_action[..., :1]).sin()
        )
        return value + self.std * torch.special.ndtri(functional.quantile_levels(ATOM_COUNT))


def make_exact_loss(shift=0.0, slope=0.0, hazard=0.0, n_step=1, amplitudes=(0.0, 0.0), drop=2):
    actor = make_actor(1, Drift.action_space, hidden_sizes=[4])
    nn.init.zeros_(actor.layers[-1].weight)
    actor.layers[-1].bias.data = torch.tensor([MEAN, MEAN, LOG_STD, LOG_STD])
    keys = dict(in_keys=["observation", "action"], out_keys=["state_action_value"])
    critics = [ValueOperator(ExactAtoms(shift, slope, hazard, n_step, amplitude), **keys) for amplitude in amplitudes]
    return TQCLoss(actor, critics, alpha_init=ALPHA, top_quantiles_to_drop_per_net=drop).make_value_estimator(
        gamma=GAMMA
    )

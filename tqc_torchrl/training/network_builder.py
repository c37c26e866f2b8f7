"""Builds the networks and the loss from their config section."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from tqc_torchrl import defaults
from tqc_torchrl.config.sections import NetworkConfig
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.actor import make_actor
from tqc_torchrl.modules.adapters import get_ensemble_size, wrap_plain_critics
from tqc_torchrl.modules.critic import QuantileCritic
from tqc_torchrl.modules.encoder import ObservationEncoder
from tqc_torchrl.modules.recurrent import add_memory
from tqc_torchrl.modules.reward_scale import RewardScale
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.policy_file import load_initial_policy
from tqc_torchrl.rollouts import RECURRENT_STATE

Critic: TypeAlias = nn.Module | Sequence[nn.Module]


def build_loss(
    config: NetworkConfig,
    source: EnvFactory,
    actor: TensorDictModuleBase | None,
    critic: Critic | None,
    backbone: Callable[[int], nn.Module] | None = None,
    loss: Callable[..., TQCLoss] | None = None,
) -> TQCLoss:
    """Build the loss, and each network that is None. `backbone` is called once per network built here."""
    if backbone is not None and actor is not None and critic is not None:
        raise InputError("backbone has no effect when both actor and critic are given: build them with it instead.")
    encoder = ObservationEncoder(
        source.fields, normalize=config.normalize_observations, damp_rare=config.damp_rare_observations
    )
    actor_encoder = encoder.exclude_fields(config.critic_only_keys) if actor is None else encoder
    if config.recurrent != "none":
        if actor is not None or critic is not None:
            raise InputError("recurrent requires the built-in actor and critics. Use backbone= to customize them.")
        add_memory([actor_encoder, encoder], source.box.size, config.recurrent_size)
    if actor is None:
        actor = make_actor(
            actor_encoder,
            source.box,
            hidden_sizes=config.actor_hidden,
            residual_blocks=config.actor_blocks,
            trains_encoder=critic is not None,
            norm=config.actor_norm,
            activation=config.activation,
            backbone=backbone,
        )
    elif getattr(actor, "detaches_features", False) and critic is None:
        raise InputError("This actor does not train its encoder: pass the critic that shares it as critic.")
    if critic is None:
        critic = QuantileCritic(
            encoder,
            source.box,
            num_critics=config.num_critics,
            num_quantiles=config.num_quantiles,
            hidden_sizes=config.critic_hidden,
            residual_blocks=config.critic_blocks,
            norm=config.critic_norm,
            input_norm=config.critic_input_norm,
            activation=config.activation,
            backbone=backbone,
        )
    critic = wrap_plain_critics(critic, [*encoder.in_keys, "action"])
    default_entropy = config.entropy_per_dimension * source.box.size
    loss_module = (loss or TQCLoss)(
        actor,
        critic,
        num_qvalue_nets=get_ensemble_size(critic) or config.num_critics,
        top_quantiles_to_drop_per_net=config.drop_per_critic,
        alpha_init=config.initial_alpha or defaults.INITIAL_ALPHA,
        fixed_alpha=config.fixed_alpha,
        target_entropy=default_entropy if config.target_entropy is None else config.target_entropy,
        huber_threshold=config.huber_threshold,
        reward_scale=RewardScale(config.gamma) if config.normalize_rewards else None,
    )
    if not isinstance(loss_module, TQCLoss):
        raise InputError(f"loss must build a tqc_torchrl.TQCLoss or a subclass, got {type(loss_module)}.")
    loss_module.make_value_estimator(gamma=config.gamma)
    if config.recurrent != "none" and backbone is not None:  # The stepper would pass sequences, without a state.
        batch = source.create_example_batch()
        loss_module.initialize(batch.set(RECURRENT_STATE, torch.zeros(len(batch), config.recurrent_size)))
    if any(map(nn.parameter.is_lazy, loss_module.parameters())):
        loss_module.initialize(source.create_example_batch())
    return loss_module


def load_init_policy(config: NetworkConfig, loss: TQCLoss, source: EnvFactory) -> None:
    """Load the actor's weights from `config.init_policy`, and its alpha unless `initial_alpha` is set."""
    assert config.init_policy is not None
    metadata = load_initial_policy(config.init_policy, loss.actor_network, source.box)
    if config.initial_alpha is None:
        # The saved alpha is 0 if it has underflowed.
        alpha = max(metadata.get("alpha", defaults.INITIAL_ALPHA), torch.finfo(torch.float32).tiny)
        loss.log_alpha.data.fill_(math.log(alpha))

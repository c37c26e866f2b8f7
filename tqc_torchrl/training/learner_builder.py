"""Builds the learner from its config section."""

import math
from collections.abc import Callable

import torch

from tqc_torchrl.config.sections import LearnerConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.interfaces import Replay
from tqc_torchrl.learner.optimizer import Adam, create_parameter_groups
from tqc_torchrl.learner.projection import has_normalization, project_after_steps
from tqc_torchrl.learner.stepper import TQCStepper
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.objectives.polyak import PolyakUpdate


def build_learner(
    config: LearnerConfig,
    loss: TQCLoss,
    replay: Replay,
    seed: int,
    make_custom_optimizer: Callable[..., torch.optim.Optimizer] | None,
) -> TQCStepper:
    actor_learning_rate = None if config.actor_learning_rate == config.learning_rate else config.actor_learning_rate
    if make_custom_optimizer is not None and (actor_learning_rate is not None or config.weight_decay):
        raise InputError("actor_learning_rate and weight_decay configure the default optimizer: set them in your own.")
    parameter_groups = create_parameter_groups(loss, actor_learning_rate, config.weight_decay)
    stepper = TQCStepper(
        loss,
        make_custom_optimizer or Adam(parameter_groups, config.learning_rate),
        PolyakUpdate(loss, tau=config.target_rate),
        replay_buffer=replay,
        batch_size=math.ceil(config.batch_size / getattr(replay, "transitions_per_sample", 1)),
        policy_delay=config.policy_delay,
        critic_only_updates=config.critic_only_updates,
        max_grad_norm=config.max_grad_norm,
        mixed_precision=config.mixed_precision,
        seed=seed,
        compile=config.compile,
        cuda_graph=config.cuda_graph,
        tf32=config.tf32,
    )
    if config.project_weights:
        project_after_steps(stepper.optimizer, *filter(has_normalization, (loss.actor_network, loss.qvalue_network)))
    return stepper

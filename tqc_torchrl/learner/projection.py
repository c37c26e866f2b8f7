"""Weight projection (Lyle et al., 2024, arXiv 2407.01800)."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tqc_torchrl.errors import InputError
from tqc_torchrl.learner.optimizer import Adam
from tqc_torchrl.modules.actor import Actor
from tqc_torchrl.modules.critic import QuantileEnsemble
from tqc_torchrl.modules.layers import normalize_weight_


def project_after_steps(optimizer: torch.optim.Optimizer, *networks: nn.Module) -> RemovableHandle:
    """After each step of `optimizer`, rescale the incoming weights of each hidden unit to unit norm.

    Weights before a normalization layer otherwise grow, which lowers their effective learning rate.
    Each of `networks` is an actor from `make_actor` or a `QuantileCritic`, built with a `norm`.

    >>> from tqc_torchrl import QuantileCritic
    >>> critic = QuantileCritic(3, 1, hidden_sizes=[32], norm="batch")
    >>> _ = project_after_steps(torch.optim.Adam(critic.parameters()), critic)
    """
    if not all(map(has_normalization, networks)):
        raise InputError("Weights can be projected only in an actor or QuantileCritic that was built with a norm.")
    weights = [layer.weight for network in networks for layer in _unwrap_module(network).layers[:-1]]
    if isinstance(optimizer, Adam):
        return optimizer.register_projection(weights)

    def project_weights(*_: Any) -> None:
        for weight in weights:
            if weight.grad is not None:
                normalize_weight_(weight)

    return optimizer.register_step_post_hook(project_weights)


def has_normalization(network: nn.Module) -> bool:
    return isinstance(module := _unwrap_module(network), Actor | QuantileEnsemble) and module.norm != "none"


def _unwrap_module(network: nn.Module) -> Any:
    return getattr(network, "module", network)

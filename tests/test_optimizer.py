import copy

import pytest
import torch
from helpers import make_loss
from torch import nn
from torch.testing import assert_close

from tqc_torchrl.errors import InputError
from tqc_torchrl.learner.optimizer import Adam, clip_gradients, create_parameter_groups, get_parameters


def make_parameters():
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape)) for shape in ((), (3,), (4, 5), (2, 3, 4))]


def run_steps(optimizer, seed, step_count=10):
    """Step with random gradients, of which a random third are missing."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(step_count):
        for parameter in get_parameters(optimizer):
            gradient = torch.randn(parameter.shape, generator=generator)
            parameter.grad = gradient if torch.rand((), generator=generator) > 1 / 3 else None
        optimizer.step()
    return get_parameters(optimizer)


@pytest.mark.parametrize("weight_decay", [0.0, 0.3])
def test_adam_matches_torch_adamw_with_groups_and_a_scheduler(weight_decay):
    def train(optimizer_type):
        parameters = make_parameters()
        groups = [{"params": parameters[:2], "betas": (0.5, 0.9)}, {"params": parameters[2:], "lr": 0.1}]
        optimizer = optimizer_type(groups, lr=0.01, eps=1e-3, weight_decay=weight_decay)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed in range(3):
            run_steps(optimizer, seed)
            scheduler.step()
        return parameters

    assert_close(train(Adam), train(torch.optim.AdamW))


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("source_type, target_type", [(torch.optim.Adam, Adam), (Adam, torch.optim.Adam), (Adam, Adam)])
def test_state_dict_is_interchangeable_with_torch_adam(source_type, target_type, has_stepped):
    source, target = source_type(make_parameters(), lr=0.1), target_type(make_parameters())
    run_steps(source, seed=0, step_count=1)  # torch's Adam has no state for the parameters that it skipped.
    run_steps(target, seed=1, step_count=3 * has_stepped)
    for new, old in zip(get_parameters(target), get_parameters(source), strict=True):
        new.data.copy_(old)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_close(run_steps(target, seed=2), run_steps(source, seed=2))


def test_clipping_matches_clip_grad_norm():
    parameters = make_parameters()
    for max_norm in (0.5, 100.0):
        for parameter in parameters[1:]:
            parameter.grad = torch.randn_like(parameter)
        clipped = clip_gradients([parameter.grad for parameter in parameters], max_norm)
        nn.utils.clip_grad_norm_(parameters, max_norm)
        assert_close(clipped, [parameter.grad for parameter in parameters])


def test_parameter_groups_keep_the_positional_order_and_exempt_alpha_from_decay():
    loss = make_loss()
    assert len(create_parameter_groups(loss)) == 1
    optimizer = Adam(create_parameter_groups(loss, actor_learning_rate=0.5, weight_decay=0.1), lr=0.25)
    assert list(map(id, get_parameters(optimizer))) == list(map(id, loss.parameters()))
    settings = {
        id(p): (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert settings[id(loss.log_alpha)] == (0.25, 0.0)
    assert {settings[id(parameter)] for parameter in loss.actor_network.parameters()} == {(0.5, 0.1)}
    assert {settings[id(parameter)] for parameter in loss.qvalue_network.parameters()} == {(0.25, 0.1)}


@pytest.mark.parametrize("settings", [{"lr": -1.0}, {"lr": float("nan")}, {"weight_decay": float("inf")}], ids=str)
def test_invalid_hyperparameters_are_rejected(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Adam(make_parameters(), **settings)

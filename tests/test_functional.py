import pytest
import torch
from torch.testing import assert_close

from tqc_torchrl import functional
from tqc_torchrl.errors import InputError

ATOMS = torch.tensor([[4.0, 5, 7], [6, 8, 12]])


def compute_pairwise_loss(atoms, targets, dropped):
    """Compute the loss and the absolute error from their definitions, in float64."""
    y, z = targets.double().sort(-1).values, atoms.double()
    weights = (y.shape[-1] - dropped - torch.arange(y.shape[-1], dtype=torch.float64)).clamp(0, 1)
    u = y[None, ..., None, :] - z[..., None]
    levels = ((torch.arange(z.shape[-1], dtype=torch.float64) + 0.5) / z.shape[-1])[:, None]
    rho = (levels - (u < 0).double()).abs() * torch.where(u.abs() <= 1, u**2 / 2, u.abs() - 0.5)
    return [(values * weights).sum(-1).mean(-1) / weights.sum() for values in (rho, u.abs())]


def test_quantile_levels(maybe_compile):
    assert_close(maybe_compile(functional.quantile_levels)(3), torch.tensor([1 / 6, 1 / 2, 5 / 6]))


def test_worked_target(maybe_compile):
    @maybe_compile
    def compute_target(atoms, terminated):
        kept = functional.truncate(functional.pool(atoms), 2)
        return kept, functional.soft_target(kept, torch.tensor(1.0), terminated, 0.9, torch.tensor(-0.2 * -0.5))

    kept, y = compute_target(ATOMS, torch.tensor(False))
    assert kept.tolist() == [4, 5, 6, 7]
    assert_close(y, torch.tensor([4.69, 5.59, 6.49, 7.39]))
    assert y.mean().item() == pytest.approx(6.04)
    assert compute_target(ATOMS, torch.tensor(True))[1].tolist() == [1, 1, 1, 1]
    assert compute_target(ATOMS * torch.nan, torch.tensor(True))[1].tolist() == [1, 1, 1, 1]


def test_worked_loss(maybe_compile):
    # Atoms equal to the target have zero loss, so value critic's mean has one nonzero term of three.
    atoms = torch.full((3, 3), 5.59).fill_diagonal_(5)
    terms = 3 * maybe_compile(functional.quantile_huber_loss)(atoms, torch.tensor([5.59])).loss
    assert_close(terms, torch.tensor([0.0290083, 0.17405 / 2, 0.1450417]), atol=1e-6, rtol=0)


def check_against_definition(loss_function, atoms, targets, dropped, tolerance=1e-5):
    atoms.requires_grad_()
    loss, error = loss_function(atoms, targets, torch.tensor(dropped))
    expected_loss, expected_error = compute_pairwise_loss(atoms, targets, dropped)
    weights = torch.rand_like(loss)
    gradient, expected = (torch.autograd.grad((value * weights).sum(), atoms)[0] for value in (loss, expected_loss))
    for actual, reference in ((loss, expected_loss), (error, expected_error), (gradient, expected)):
        assert_close(actual, reference.float(), rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_loss_is_the_pairwise_formula(seed):
    torch.manual_seed(seed)
    critics, quantiles, count = torch.randint(1, 9, (3,)).tolist()
    shape = torch.randint(1, 4, (seed % 4,)).tolist()
    offset, spread = [(0, 1), (0, 30), (1e4, 0.5), (-1e5, 2e3)][seed // 10]
    atoms, targets = (offset + spread * torch.randn(size) for size in ([critics, *shape, quantiles], [*shape, count]))
    check_against_definition(functional.quantile_huber_loss, atoms, targets, (count - 1) * (seed % 5) / 4)


@pytest.mark.parametrize("count", [12, 450])
def test_ties_fractions_and_large_returns(maybe_compile, count):
    loss = maybe_compile(functional.quantile_huber_loss)
    for offset, dropped in ((0, 0.0), (0, 2.5), (1e4, 4.0), (0, count - 1.0)):
        targets = offset + torch.randint(0, 4, (6, count)).float()
        targets[0] = offset  # A terminated transition: all its targets are equal.
        check_against_definition(loss, offset + 2 * torch.randn(2, 6, 5), targets, dropped)


def test_nan_target_propagates(maybe_compile):
    targets = torch.tensor([[1.0, torch.nan, 2.0]])
    assert maybe_compile(functional.quantile_huber_loss)(torch.zeros(1, 1, 2), targets).loss.isnan().all()


def test_saturated_tanh_matches_float64(maybe_compile):
    def compute_results(function, dtype):
        mean = torch.tensor([[0.3, -12.0, 25.0]], dtype=dtype, requires_grad=True)
        log_std = torch.tensor([[-20.0, 0.0, 2.0]], dtype=dtype, requires_grad=True)
        log_prob = function(mean, log_std, torch.tensor([[0.5, -1.0, 2.0]], dtype=dtype))
        return [value.float() for value in (log_prob, *torch.autograd.grad(log_prob.sum(), [mean, log_std]))]

    def compute_reference(mean, log_std, noise):
        gaussian = torch.distributions.Normal(0.0, 1.0).log_prob(noise) - log_std
        return (gaussian + 2 * (mean + log_std.exp() * noise).cosh().log()).sum(-1)

    compute_log_prob = maybe_compile(lambda *inputs: functional.squashed_gaussian(*inputs)[1])
    assert_close(compute_results(compute_log_prob, torch.float32), compute_results(compute_reference, torch.float64))


@pytest.mark.parametrize("dropped", [-1, 6, 5.5])
def test_invalid_drop_count_error_names_the_range(dropped):
    with pytest.raises(InputError, match="from 0 to 5"):
        functional.truncate(functional.pool(ATOMS), dropped)


def test_shapes_are_checked():
    with pytest.raises(InputError, match="reward must have"):
        functional.soft_target(torch.zeros(3, 2), torch.zeros(3, 1), torch.zeros(3).bool(), 0.9, torch.zeros(3))
    with pytest.raises(InputError, match=r"\[N, \*batch, M\]"):
        functional.quantile_huber_loss(torch.zeros(2, 3, 5), torch.zeros(4, 5))

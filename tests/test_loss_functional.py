"""The loss as a pure function of its registered tensors, the batch and the noise."""

import copy

import pytest
import torch
from helpers import (
    ACTION_SIZE,
    OBSERVATION_SIZE,
    attach_updater,
    clone_tensors,
    get_changed_parameters,
    make_loss,
    make_random_batch,
    make_stock_actor,
    make_stock_critic,
    sum_losses,
)
from tensordict import TensorDict
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tqc_torchrl import ObservationEncoder, QuantileCritic, RewardScale, TQCLoss, make_actor

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def make_fast_loss(**settings):
    """Build a small loss with every feature of the `fast` preset."""
    encoder = ObservationEncoder(OBSERVATION_SIZE, normalize=True, damp_rare=True)
    actor = make_actor(encoder, ACTION_SIZE, hidden_sizes=[8], norm="layer")
    critic = QuantileCritic(encoder, ACTION_SIZE, num_critics=2, num_quantiles=5, hidden_sizes=[8, 8], norm="batch")
    loss = TQCLoss(actor, critic, reward_scale=RewardScale(), **settings)
    loss.observe(make_random_batch(32))
    return loss


def make_stock_loss():
    return TQCLoss(make_stock_actor(), make_stock_critic(), num_qvalue_nets=2)


def make_noisy_batch(*shape):
    batch = make_random_batch(*shape)
    batch["action_noise"], batch["next", "action_noise"] = torch.randn(2, *shape, ACTION_SIZE)
    return batch


def compute_seeded_loss(loss, batch):
    torch.manual_seed(1)
    return sum_losses(loss(batch))


@pytest.mark.parametrize("group", ["actor_network_params", "qvalue_network_params", "target_qvalue_network_params"])
@pytest.mark.parametrize("make", [make_fast_loss, make_stock_loss])
def test_to_module_swaps_the_weights_of_each_group(make, group):
    loss, batch = make().eval(), make_random_batch(8)
    original, parameters = compute_seeded_loss(loss, batch), list(loss.parameters())
    zeroed = copy.deepcopy(loss)
    getattr(zeroed, group).data.zero_()
    with TensorDict({group: getattr(loss, group).data.clone().zero_()}).to_module(loss):
        swapped = compute_seeded_loss(loss, batch)
    assert swapped != original
    if make is make_stock_loss:  # Zeroing in place also changes the normalizer that the other groups share.
        assert swapped == compute_seeded_loss(zeroed, batch)
    assert compute_seeded_loss(loss, batch) == original
    assert list(map(id, loss.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("make", [make_fast_loss, make_stock_loss])
def test_functional_call_equals_the_loss_that_owns_the_tensors(make):
    template, owner, batch = make(), make(), make_random_batch(8)
    before = clone_tensors(template)
    params = {name: value.detach().clone().requires_grad_() for name, value in owner.named_parameters()}
    buffers = {name: value.clone() for name, value in owner.named_buffers()}
    actual = compute_seeded_loss(lambda batch: functional_call(template, (params, buffers), (batch,)), batch)
    expected = compute_seeded_loss(owner, batch)
    (actual + expected).backward()
    assert actual == expected
    assert_close([value.grad for value in params.values()], [value.grad for value in owner.parameters()])
    assert_close(buffers, dict(owner.named_buffers()))
    assert not any(get_changed_parameters(template, before))


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_vmap_over_agents_equals_separate_agents(backend):
    agents = [
        make_fast_loss(top_quantiles_to_drop_per_net=index / 2, huber_threshold=0.1 + index, target_entropy=-index)
        for index in range(3)
    ]
    for index, agent in enumerate(agents):
        attach_updater(agent).make_value_estimator(gamma=0.9 + index / 30)
    (params, buffers), batches = stack_module_state(agents), make_noisy_batch(3, 8)

    def compute_total(params, buffers, columns):
        return sum_losses(functional_call(agents[0], (params, buffers), (TensorDict(columns, [8]),)))

    compute_gradients = vmap(grad(compute_total))
    if backend:
        compute_gradients = torch.compile(compute_gradients, fullgraph=True, backend=backend)
    gradients = compute_gradients({name: value.detach() for name, value in params.items()}, buffers, batches.to_dict())
    for index, agent in enumerate(agents):
        sum_losses(agent(batches[index])).backward()
        for name, parameter in agent.named_parameters():
            assert_close(gradients[name][index], parameter.grad, atol=1e-5, rtol=1e-4)
        assert_close({name: value[index] for name, value in buffers.items()}, dict(agent.named_buffers()))


def test_noise_from_the_batch_replaces_random_draws():
    loss, batch = make_loss(), make_noisy_batch(8)
    rng_state, before = torch.get_rng_state(), clone_tensors(loss)
    first = loss(batch)
    assert torch.equal(torch.get_rng_state(), rng_state) and not any(get_changed_parameters(loss, before))
    batch["next", "action_noise"] += 1
    second = loss(batch)
    assert second["loss_qvalue"] != first["loss_qvalue"] and second["loss_actor"] == first["loss_actor"]


def test_tunable_scalars_change_without_recompilation():
    loss, batch, graphs = make_fast_loss().eval(), make_noisy_batch(8), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=record_graph)
    original = sum_losses(compiled(batch.copy()))
    loss.top_quantiles_to_drop_per_net, loss.huber_threshold, loss.target_entropy = 0.5, 0.2, 3.0
    loss.value_estimator.gamma.fill_(0.5)
    loss.observe(make_random_batch(4, 8))
    changed = sum_losses(compiled(batch.copy()))
    assert len(graphs) == 1 and changed != original
    assert_close(changed, sum_losses(loss(batch)))


def test_forward_leaves_clamping_log_alpha_to_the_caller():
    loss, batch = make_loss(max_alpha=0.5), make_noisy_batch(8)
    unclamped = loss.forward(batch)
    assert loss.log_alpha == 0 and unclamped["alpha"].item() == pytest.approx(0.5)
    assert_close(loss(batch).to_dict(), unclamped.to_dict())
    assert loss.log_alpha.exp().item() == pytest.approx(0.5)


def test_forward_uses_the_overrides_of_a_subclass():
    class ScaledLoss(TQCLoss):
        def actor_loss(self, tensordict):
            loss, metadata = super().actor_loss(tensordict)
            return 2 * loss, metadata

        def qvalue_v2_loss(self, tensordict):
            loss, metadata = super().qvalue_v2_loss(tensordict)
            return 3 * loss, metadata

    base, batch = make_loss(), make_noisy_batch(8)
    expected, actual = base(batch), ScaledLoss(base.actor_network, base.qvalue_network)(batch)
    assert actual["loss_actor"] == 2 * expected["loss_actor"] and actual["loss_qvalue"] == 3 * expected["loss_qvalue"]


@pytest.mark.parametrize("make", [make_fast_loss, make_loss])
def test_autocast_lowers_only_the_hidden_products(make):
    dtypes = {}

    class RecordDtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            if isinstance(output, torch.Tensor):
                name = function.overloadpacket.__name__
                dtypes.setdefault((name, output.shape[-1]) if name in ("bmm", "addmm") else name, set()).add(
                    output.dtype
                )
            return output

    loss, batch = make(), make_noisy_batch(32)
    expected, hidden_size = copy.deepcopy(loss)(batch), loss.actor_network.hidden_sizes[0]
    with torch.autocast("cpu", torch.bfloat16), RecordDtypes():
        actual = loss(batch)
    assert dtypes["bmm", hidden_size] == dtypes["addmm", hidden_size] == {torch.bfloat16}
    assert dtypes["bmm", 5] == dtypes["addmm", 2 * ACTION_SIZE] == dtypes["tanh"] == dtypes["mean"] == {torch.float32}
    assert_close(actual.to_dict(), expected.to_dict(), atol=0.02, rtol=0.02)
    sum_losses(actual).backward()
    assert {parameter.grad.dtype for parameter in loss.parameters()} == {torch.float32}


def test_statistics_stay_tied_when_a_network_is_converted_separately():
    loss = make_fast_loss()
    loss.actor_network.double()
    loss.double().observe(make_random_batch(16))
    key = ("encoder", "field_encoders", "0", "inverse_scale")
    assert loss.actor_network_params[key] is loss.actor_network.encoder.field_encoders[0].inverse_scale

"""TorchRL's TQCLoss is the reference: the same weights and noise must give the same results."""

import copy
import pickle

import pytest
import torch
from helpers import ACTION_SIZE, OBSERVATION_SIZE, make_random_batch, make_stock_actor, make_stock_critic, sum_losses
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, set_composite_lp_aggregate
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Bounded, Composite
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from tqc_torchrl import QuantileCritic, TQCLoss, make_actor

TOLERANCE = dict(atol=1e-5, rtol=1e-5)
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater", "ignore:SACLoss with reduction")


def perturb_parameters(parameters):
    for tensor in parameters.values(True, True):
        tensor.data.add_(0.3 * torch.randn_like(tensor))


def make_loss_pair(make_critic=make_stock_critic, make_policy=make_stock_actor, **settings):
    """Return TorchRL's loss and this package's, with the same state."""
    reference, subject = (
        loss_class(make_policy(), make_critic(), **settings) for loss_class in (objectives.TQCLoss, TQCLoss)
    )
    if reference.delay_qvalue:
        perturb_parameters(reference.target_qvalue_network_params)
    subject.load_state_dict(reference.state_dict())
    return reference, subject


def compute_results(loss, batch, call=None):
    batch = batch.clone()
    torch.manual_seed(1)
    target = loss.compute_target(batch)
    output = (loss if call is None else call)(batch)
    loss.zero_grad()
    sum_losses(output).sum().backward()
    gradients = {name: weight.grad for name, weight in loss.named_parameters() if weight.grad is not None}
    return dict(target=target, td_error=batch[loss.tensor_keys.priority], **output), gradients


def assert_same(reference, subject, batch):
    for expected, actual in zip(compute_results(reference, batch), compute_results(subject, batch), strict=True):
        assert_close(actual, expected, **TOLERANCE)


@pytest.mark.parametrize("seed", range(16))
def test_custom_modules_over_random_sizes(seed):
    torch.manual_seed(seed)
    critic_count, quantile_count = torch.randint(1, 6, (2,)).tolist()
    reference, subject = make_loss_pair(
        # TorchRL's loss does not train a list of one.
        lambda: (
            [make_stock_critic(quantile_count) for _ in range(critic_count)]
            if seed % 2 and critic_count > 1
            else make_stock_critic(quantile_count)
        ),
        num_qvalue_nets=critic_count,
        top_quantiles_to_drop_per_net=seed % quantile_count,
        deactivate_vmap=seed % 4 == 3,
    )
    assert_same(reference, subject, make_random_batch(*torch.randint(1, 6, (1 + seed % 3,)).tolist()))


def make_quantile_critic_pair(critic_count, quantile_count, drop, observation=OBSERVATION_SIZE):
    actor = make_actor(observation, ACTION_SIZE, hidden_sizes=[8])
    critic = QuantileCritic(
        observation, ACTION_SIZE, num_critics=critic_count, num_quantiles=quantile_count, hidden_sizes=[16]
    )
    subject = TQCLoss(actor, critic, top_quantiles_to_drop_per_net=drop, alpha_init=0.3)
    perturb_parameters(subject.target_qvalue_network_params)
    member = make_stock_critic(
        head=MLP(observation + ACTION_SIZE, quantile_count, num_cells=[16], activation_class=nn.ReLU)
    )
    reference = objectives.TQCLoss(
        copy.deepcopy(actor),
        member,
        num_qvalue_nets=critic_count,
        top_quantiles_to_drop_per_net=drop,
        alpha_init=0.3,
    )
    for group in ("qvalue_network_params", "target_qvalue_network_params"):
        for reference_weight, subject_weight in pair_parameters(getattr(reference, group), getattr(subject, group)):
            reference_weight.data.copy_(to_reference_layout(subject_weight, reference_weight))
    return reference, subject


def pair_parameters(reference, subject):
    return [
        (reference["module", "head", str(2 * layer), name], subject["module", "layers", str(layer), name])
        for layer in range(2)
        for name in ("weight", "bias")
    ]


def to_reference_layout(tensor, like):
    return tensor.mT.reshape(like.shape)


def assert_same_with_quantile_critic(reference, subject, batch, call=None):
    (expected, reference_gradients), (actual, subject_gradients) = (
        compute_results(reference, batch),
        compute_results(subject, batch, call),
    )
    assert_close(actual, expected, **TOLERANCE)
    for name in (name for name in reference_gradients if not name.startswith("qvalue")):
        assert_close(subject_gradients[name], reference_gradients[name], **TOLERANCE)
    for reference_weight, subject_weight in pair_parameters(
        reference.qvalue_network_params, subject.qvalue_network_params
    ):
        assert_close(to_reference_layout(subject_weight.grad, reference_weight), reference_weight.grad, **TOLERANCE)


@pytest.mark.parametrize("seed", range(16))
def test_quantile_critic_over_random_sizes(seed):
    torch.manual_seed(seed)
    critic_count, quantile_count = torch.randint(1, 6, ()).item(), torch.randint(1, 30, ()).item()
    batch, repeat_count = make_random_batch(*torch.randint(1, 6, (1 + seed % 3,)).tolist()), 30 if seed % 4 == 0 else 1
    for key in ("observation", ("next", "observation")):
        batch[key] = batch[key].tile(repeat_count)  # Wide observations use EnsembleLinear.forward_split.
    assert_same_with_quantile_critic(
        *make_quantile_critic_pair(
            critic_count, quantile_count, seed % quantile_count, OBSERVATION_SIZE * repeat_count
        ),
        batch,
    )


@pytest.mark.slow
def test_compiled_as_one_graph():
    reference, subject = make_quantile_critic_pair(3, 7, 2)
    compiled = torch.compile(subject, fullgraph=True, options={"fallback_random": True})
    assert_same_with_quantile_critic(reference, subject, make_random_batch(8), compiled)


@pytest.mark.parametrize(
    "settings",
    [
        dict(reduction="sum"),
        dict(reduction="none"),
        dict(reduction="none", scalar_output_mode="non_tensor"),
        dict(fixed_alpha=True, alpha_init=0.2),
        dict(min_alpha=2.0),
        dict(max_alpha=0.5),
        dict(min_alpha=0.1, max_alpha=0.2),
        dict(target_entropy=-0.5),
        dict(delay_qvalue=False),
        dict(use_prioritized_weights=False),
        dict(separate_losses=True, action_spec=Bounded(-1, 1, (ACTION_SIZE,))),
    ],
    ids=str,
)
@pytest.mark.parametrize("extras", [False, True])
def test_arguments(settings, extras):
    batch = make_random_batch(9)
    if extras:
        batch["priority_weight"], batch["collector", "mask"] = torch.rand(9), torch.arange(9) > 1
        batch["steps_to_next_obs"] = torch.randint(1, 4, (9, 1))
    assert_same(*make_loss_pair(**settings), batch)


def test_skip_done_states_changes_nothing():
    assert_same(*make_loss_pair(skip_done_states=True), make_random_batch(9, terminated=0))


@pytest.mark.parametrize("settings", [dict(gamma=0.5), dict(gamma=0.9, average_rewards=True)], ids=str)
def test_value_estimator(settings):
    reference, subject = make_loss_pair(top_quantiles_to_drop_per_net=0)
    for loss in (reference, subject):
        loss.make_value_estimator(objectives.ValueEstimators.TD0, **settings)
    assert_same(reference, subject, make_random_batch(9))
    with pytest.raises(NotImplementedError):
        subject.make_value_estimator(objectives.ValueEstimators.GAE)


def test_nested_keys():
    observation, action = ("robot", "joints"), ("robot", "torque")
    reference, subject = make_loss_pair(
        lambda: make_stock_critic(in_keys=[observation, action]),
        lambda: make_stock_actor(observation=observation, action=action),
        target_entropy=-2.0,
    )
    batch = make_random_batch(9)
    renames = {"observation": observation, "action": action, ("next", "observation"): ("next", *observation)}
    renames |= {("next", name): ("next", "task", name) for name in ("reward", "done", "terminated")}
    for old, new in renames.items():
        batch.rename_key_(old, new)
    for loss in (reference, subject):
        loss.set_keys(**{name: ("task", name) for name in ("reward", "done", "terminated", "priority")})
    assert_same(reference, subject, batch)
    assert set(subject.in_keys) == set(renames.values())


class CompositeParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(OBSERVATION_SIZE, 4)

    def forward(self, observation):
        first_loc, first_log_scale, second_loc, second_log_scale = self.linear(observation).chunk(4, -1)
        return first_loc, first_log_scale.exp(), second_loc, second_log_scale.exp()


def make_composite_actor(out_keys=None, **distribution_kwargs):
    keys = [("params", component, name) for component in "ab" for name in ("loc", "scale")]
    return ProbabilisticActor(
        TensorDictModule(CompositeParameters(), ["observation"], keys),
        in_keys=["params"],
        out_keys=out_keys,
        distribution_class=CompositeDistribution,
        distribution_kwargs=dict(distribution_map=dict(a=TanhNormal, b=TanhNormal), **distribution_kwargs),
    )


class CompositeCritic(MLP):
    def forward(self, observation, action):
        return super().forward(observation, action["a"], action["b"])


def make_composite_critic():
    network = CompositeCritic(OBSERVATION_SIZE + ACTION_SIZE, 5, num_cells=[8])
    return TensorDictModule(network, ["observation", "action"], ["state_action_value"])


def make_composite_batch():
    batch = make_random_batch(9)
    batch["action"] = dict(zip("ab", batch.pop("action").chunk(2, -1), strict=True))
    return batch


def test_composite_action_without_name_map():
    spec = Composite(action=Composite(a=Bounded(-1, 1, (1,)), b=Bounded(-1, 1, (1,))))
    with set_composite_lp_aggregate(True):
        reference, loss = make_loss_pair(
            make_composite_critic, lambda: make_composite_actor(["action"]), action_spec=spec
        )
        assert_same(reference, loss, make_composite_batch())


@pytest.mark.parametrize(
    "keys", [dict(a="a", b="b"), dict(a=("action", "a"), b=("action", "b"))], ids=["root", "nested"]
)
def test_composite_action_with_named_components(keys):
    critic = make_stock_critic(head=MLP(OBSERVATION_SIZE + 1, 5), in_keys=["observation", keys["b"]])
    loss, batch = TQCLoss(make_composite_actor(name_map=keys), critic), make_composite_batch()
    if keys["a"] == "a":
        batch.update(batch.pop("action"))
    replayed_action = batch[keys["b"]].requires_grad_()
    loss(batch)["loss_actor"].backward()
    assert loss.target_entropy == -2 and replayed_action.grad is None and batch[keys["b"]] is replayed_action
    assert loss.actor_network[0].module.linear.weight.grad.abs().sum(1).all()


@pytest.mark.parametrize(
    "updater",
    [
        lambda loss: objectives.SoftUpdate(loss, eps=0.6),
        lambda loss: objectives.HardUpdate(loss, value_network_update_interval=2),
    ],
)
def test_training_loop_with_torchrl_updaters(updater):
    reference, subject = make_loss_pair()
    batch = make_random_batch(9)
    for loss in (reference, subject):
        target_updater, optimizer = updater(loss), torch.optim.SGD(loss.parameters(), 0.05)
        for _ in range(5):
            compute_results(loss, batch)
            optimizer.step()
            target_updater.step()
    assert_same(reference, subject, batch)
    reference.load_state_dict(subject.state_dict())


def test_parameters_can_be_indexed_by_critic():
    _, subject = make_loss_pair()
    batch = make_random_batch(3)
    with subject.qvalue_network_params[1].to_module(subject.qvalue_network):
        quantiles = subject.qvalue_network(batch.copy())["state_action_value"]
    assert_close(quantiles, subject.quantiles(batch)[1])


def test_keyword_tensors_replace_a_tensordict():
    _, subject = make_loss_pair()
    flat = make_random_batch(3).flatten_keys("_")
    assert len(subject(**flat)) == 5
    subject.select_out_keys("loss_actor", "loss_qvalue")
    assert len(subject(**flat)) == 2


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss)), lambda loss: loss.double()]
)
@pytest.mark.parametrize("make", [lambda: make_loss_pair()[1], lambda: make_quantile_critic_pair(2, 5, 1)[1]])
def test_copies_and_casts_read_their_own_registered_weights(make, duplicate):
    loss = duplicate(make())
    dtype = loss.log_alpha.dtype
    batch = make_random_batch(5, terminated=0).apply(
        lambda value: value.to(dtype) if value.is_floating_point() else value
    )
    for group in (loss.actor_network_params, loss.qvalue_network_params, loss.target_qvalue_network_params):
        before, _ = compute_results(loss, batch)
        perturb_parameters(group)
        after, _ = compute_results(loss, batch)
        assert after["loss_qvalue"].dtype == dtype
        assert all(t.dtype == dtype for net in (loss.actor_network, loss) for t in net.buffers())
        assert after["loss_qvalue"] != before["loss_qvalue"]
    assert isinstance(loss(batch), TensorDict)

"""Adapts users' actors and critics to the protocols in `interfaces`. All checks of concrete network types are here."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModuleBase, set_composite_lp_aggregate
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.data import Bounded, Composite, TensorSpec
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.modules.distributions.utils import rsample_and_log_prob

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules import interfaces
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.actor import Actor
from tqc_torchrl.modules.critic import QuantileCritic
from tqc_torchrl.modules.encoder import ObservationEncoder, OneHotEncoder
from tqc_torchrl.modules.layers import EnsembleBatchNorm
from tqc_torchrl.modules.normalization import RunningMoments
from tqc_torchrl.modules.parameters import call_with_params, get_named_tensors
from tqc_torchrl.modules.stacking import create_permuted_copies, find_common_tensors, stack_tensors, stack_values


class DistributionActor:
    """Adapts a TorchRL actor, such as a `ProbabilisticActor`, through its ``get_dist``.

    On the env's own box, the log-probability contains a constant that depends on the action units. It would act as
    a reward per step and shift the entropy target, so it is removed.
    """

    noise_size = None

    def __init__(self, network: Any, action_spec: TensorSpec | None) -> None:
        self.network, self.action_spec = network, action_spec

    def sample_action(self, batch: TensorDictBase, noise: Tensor | None) -> interfaces.ActionSample:
        with set_exploration_type(ExplorationType.RANDOM), set_composite_lp_aggregate(True), set_recurrent_mode(True):
            distribution = self.network.get_dist(batch)
            action, log_prob = rsample_and_log_prob(distribution)
        if isinstance(distribution, CompositeDistribution):
            components = [(component, action[key], None) for key, component in distribution.dists.items()]
        else:
            components = [(distribution, action, self.action_spec)]
        for component, values, spec in components:
            log_prob = log_prob + _compute_log_half_volume(component, values, spec, batch.ndim)
        return interfaces.ActionSample(action, log_prob)


class StackedCritic:
    """Adapts N critic modules with the same structure: runs the first with each member's slice of stacked tensors."""

    def __init__(self, members: Sequence[Any], stacked_names: Sequence[str], use_vmap: bool) -> None:
        self.members, self.stacked_names, self.use_vmap = list(members), tuple(stacked_names), use_vmap
        self.num_critics = len(members)
        self.num_quantiles: int | None = None
        self.out_key: NestedKey = "state_action_value"
        self._buffer_names = frozenset(name for name, _ in members[0].named_buffers(remove_duplicate=False))

    def compute_quantiles(
        self,
        params: Mapping[str, Tensor],
        batch: TensorDictBase,
        norm_batch: TensorDictBase | None = None,
        *,
        update_running_stats: bool = False,
        mean_only: bool = False,
    ) -> Tensor:
        template, stacked = self.members[0], {name: params[name] for name in self.stacked_names}

        def call_member(member_params: dict[str, Tensor]) -> Tensor:
            inputs = batch.select(*template.in_keys, strict=False)
            with set_recurrent_mode(True):
                return call_with_params(template, {**params, **member_params}, template, inputs)[self.out_key]

        quantiles = None
        if self.use_vmap:
            try:
                quantiles = torch.vmap(call_member, randomness="different")(stacked)
            except RuntimeError:
                # vmap cannot batch some modules, such as spectral norm. The loop raises any other error again.
                quantiles = None
        if quantiles is None:
            quantiles, self.use_vmap = self._call_sequentially(call_member, stacked), False
        if quantiles.shape[1:-1] != batch.shape or quantiles.ndim != batch.ndim + 2:
            raise InputError(
                f"A critic must output [*batch, M] quantiles for a batch of shape {list(batch.shape)}, "
                f"got {list(quantiles.shape[1:])}."
            )
        return quantiles.to(torch.promote_types(quantiles.dtype, torch.float32))

    @torch.no_grad()
    def materialize(self, params: Mapping[str, Tensor], batch: TensorDictBase) -> None:
        """Run each member on `batch`, and fill the uninitialized tensors in `params` from the members."""
        device = next(iter(params.values())).device
        for member in self.members:
            member.to(device)(batch.copy())
        for name in self.stacked_names:
            if is_lazy(tensor := params[name]):
                values = stack_values(self.members, name)
                tensor.materialize(values.shape, dtype=values.dtype)
                tensor.data.copy_(values)

    def _call_sequentially(self, call_member: Any, stacked: dict[str, Tensor]) -> Tensor:
        # Slices share one version counter, so a member that updates a buffer in place must work on a copy.
        slices = [
            {
                name: tensor[index].clone() if name in self._buffer_names else tensor[index]
                for name, tensor in stacked.items()
            }
            for index in range(self.num_critics)
        ]
        quantiles = torch.stack([call_member(member_params) for member_params in slices])
        for name, tensor in stacked.items():
            if name in self._buffer_names:
                tensor.copy_(torch.stack([member_params[name].detach() for member_params in slices]))
        return quantiles


class PlainCritic(TensorDictModuleBase):
    """Adapts an `nn.Module` critic, by the number of tensors that its ``forward`` accepts.

    It receives each observation field and the action; or the concatenated fields and the action; or all of them
    concatenated.
    """

    def __init__(self, module: nn.Module, in_keys: Sequence[NestedKey]) -> None:
        super().__init__()
        self.module, self.in_keys, self.out_keys = module, list(in_keys), ["state_action_value"]
        counts = [count for count in (len(in_keys), 2, 1) if _accepts_arguments(module.forward, count)]
        if not counts:
            raise InputError(f"{type(module).__name__}.forward must accept the tensors {self.in_keys} to be a critic.")
        self._argument_count = counts[0]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = [tensordict[key] for key in self.in_keys]
        if self._argument_count < len(inputs):
            flat = [tensor.reshape(*tensordict.shape, -1).to(inputs[-1].dtype) for tensor in inputs]
            inputs = [torch.cat(flat, -1)] if self._argument_count == 1 else [torch.cat(flat[:-1], -1), inputs[-1]]
        return tensordict.set(self.out_keys[0], self.module(*inputs))


class AdaptedCritic(NamedTuple):
    """A critic and its tensors: `critic_params` are trained by the critic loss, `shared_params` by the actor loss."""

    critic: interfaces.Critic
    network: Any
    critic_params: dict[str, Tensor]
    shared_params: dict[str, Tensor]


def adapt_actor(network: Any, action_spec: TensorSpec | None) -> tuple[interfaces.Actor, NestedKey, int]:
    """Return the actor, its action key, and the action size according to the spec (0 without one)."""
    if not hasattr(network, "get_dist"):
        raise InputError(
            f"actor_network must come from make_actor or be a TorchRL ProbabilisticActor; got {type(network).__name__}."
        )
    action_key = network.dist_sample_keys[0] if len(network.dist_sample_keys) == 1 else "action"
    if isinstance(network, Actor):
        return network, action_key, network.noise_size
    spec, batch_ndim = getattr(network, "spec", None) if action_spec is None else action_spec, 0
    if isinstance(spec, Composite):
        parent = spec if isinstance(action_key, str) else spec.get(action_key[:-1], spec)
        spec, batch_ndim = spec.get(action_key, None), parent.ndim
    leaves = spec.values(True, True) if isinstance(spec, Composite) else [spec]
    action_size = sum(leaf.shape[batch_ndim:].numel() for leaf in leaves if leaf is not None)
    return DistributionActor(network, spec), action_key, action_size


def adapt_critic(
    network: Any, count: int | None, actor: Any, *, separate_losses: bool, use_vmap: bool
) -> AdaptedCritic:
    """Adapt a `QuantileCritic`, a module to be copied `count` times, or a list of modules."""
    network = wrap_plain_critics(network, [*actor.in_keys, *actor.dist_sample_keys])
    count = _resolve_ensemble_size(count, get_ensemble_size(network))
    if isinstance(network, QuantileCritic):
        return AdaptedCritic(network, network, get_named_tensors(network), {})
    is_list = isinstance(network, list)
    template = network[0] if is_list else network
    if any(isinstance(module, TensorDictBase) for module in template.modules()):
        raise InputError("A critic that holds a TensorDictParams cannot be stacked: use plain nn.Parameters.")

    actor_ids = {id(tensor) for tensor in get_named_tensors(actor).values()}
    shared = [tensor for tensor in get_named_tensors(template).values() if id(tensor) in actor_ids]
    trains_shared = getattr(actor, "detaches_features", False)
    if not (separate_losses or trains_shared) and any(isinstance(tensor, nn.Parameter) for tensor in shared):
        shared = []  # As in TorchRL, each critic then trains its own copy.
    # `observe` updates the template's normalizers, so all members must read those.
    normalizers = [module for module in template.modules() if isinstance(module, RunningMoments)]
    unstacked = shared + [buffer for normalizer in normalizers for buffer in normalizer.buffers()]
    if is_list:
        members = network
        unstacked += [tensor for tensor in find_common_tensors(members) if id(tensor) not in actor_ids]
    else:
        members = create_permuted_copies(template, count, unstacked)
    params, unstacked_ids = stack_tensors(members, unstacked), set(map(id, unstacked))
    stacked_names = [name for name, tensor in params.items() if id(tensor) not in unstacked_ids]
    shared_ids = set() if trains_shared else set(map(id, shared))
    shared_params = {name: tensor for name, tensor in params.items() if id(tensor) in shared_ids}
    critic_params = {name: tensor for name, tensor in params.items() if name not in shared_params}
    return AdaptedCritic(StackedCritic(members, stacked_names, use_vmap), template, critic_params, shared_params)


def wrap_plain_critics(network: Any, in_keys: Sequence[NestedKey]) -> Any:
    """Wrap a plain `nn.Module`, or each one in a sequence, so that it reads `in_keys` from a TensorDict."""
    if isinstance(network, Sequence | nn.ModuleList) and not isinstance(network, str):
        return [wrap_plain_critics(member, in_keys) for member in network]
    if not isinstance(network, nn.Module):
        raise InputError(f"A critic must be an nn.Module or a list of them; got {type(network).__name__}.")
    return network if hasattr(network, "in_keys") else PlainCritic(network, in_keys)


def get_ensemble_size(network: Any) -> int | None:
    """Return the number of critics in a list or a `QuantileCritic`, or None for a module that is to be copied."""
    if isinstance(network, QuantileCritic):
        return network.num_critics
    return len(network) if isinstance(network, list) else None


def set_action(batch: TensorDictBase, action: Any, action_key: NestedKey, sample_keys: Sequence[NestedKey]) -> None:
    """Write a sampled action into `batch`, where it replaces the replayed one."""
    if isinstance(action, TensorDictBase):
        # A composite sample is keyed from the root if the actor's keys name its entries, and otherwise is nested.
        batch.update(action.select(*sample_keys, strict=False))
        action = action.get(action_key, action)
    batch.set(action_key, action)


def find_mutable_buffers(network: nn.Module) -> tuple[str, ...]:
    """Return the names of the buffers that any forward pass may modify: those of users' modules."""
    return tuple(
        name
        for prefix, module in network.named_modules(remove_duplicate=False)
        if not isinstance(module, ActionBox | EnsembleBatchNorm | OneHotEncoder | RunningMoments)
        for name, _ in module.named_buffers(prefix, recurse=False, remove_duplicate=False)
    )


def find_shared_image_encoder(actor: nn.Module, critic: nn.Module) -> ObservationEncoder | None:
    """Return the critic's encoder if it has images and the actor has no others, so that one pass serves both."""
    if not (isinstance(actor, Actor) and isinstance(critic, QuantileCritic)):
        return None
    actor_encoder, encoder = actor.encoder, critic.module.encoder
    if not (isinstance(actor_encoder, ObservationEncoder) and isinstance(encoder, ObservationEncoder)):
        return None
    image_encoders = encoder.get_image_encoders()
    return encoder if image_encoders and actor_encoder.get_image_encoders() <= image_encoders else None


def are_builtin_networks(actor: Any, critic: Any) -> bool:
    """Return whether the networks contain no user code, and are therefore known to compile without graph breaks."""
    return (type(actor), type(critic)) == (Actor, QuantileCritic) and all(
        type(network.encoder) is ObservationEncoder and network.backbone is None for network in (actor, critic.module)
    )


def _accepts_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _resolve_ensemble_size(requested: int | None, actual: int | None) -> int:
    if None not in (requested, actual) and requested != actual:
        raise InputError(f"num_qvalue_nets is {requested}, but {actual} critics were given.")
    size = next(size for size in (requested, actual, defaults.NUM_CRITICS) if size is not None)
    if size < 1:
        raise InputError(f"num_qvalue_nets must be at least 1, got {size}.")
    return size


def _compute_log_half_volume(
    distribution: Any, action: Tensor, spec: TensorSpec | None, batch_ndim: int
) -> Tensor | float:
    """Return ``sum(log((high - low) / 2))``, which converts a log-probability to the [-1, 1] box."""
    # The distribution's bounds take precedence: they, not the spec, define the squashing.
    if hasattr(distribution, "low") and hasattr(distribution, "high"):
        width = distribution.high - distribution.low
    elif isinstance(spec, Bounded):
        width = spec.space.high - spec.space.low
    else:
        return 0.0
    log_half_width = (torch.as_tensor(width).to(action) / 2).log().nan_to_num(posinf=0.0, neginf=0.0)
    extra_ndim = max(0, log_half_width.ndim - action.ndim + batch_ndim)
    if log_half_width.shape[:extra_ndim].numel() > 1 and spec is not None:
        log_half_width = log_half_width[(0,) * extra_ndim]  # The spec of a batched env.
    return log_half_width.expand_as(action).reshape(*action.shape[:batch_ndim], -1).sum(-1)

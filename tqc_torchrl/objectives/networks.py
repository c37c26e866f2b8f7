"""The base class of `TQCLoss`, which registers the networks' tensors and calls the networks through them."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.objectives import LossModule

from tqc_torchrl.modules import adapters
from tqc_torchrl.modules.encoder import ObservationEncoder
from tqc_torchrl.modules.interfaces import Actor
from tqc_torchrl.modules.parameters import ParameterGroup, call_with_params, get_named_tensors

# "online" trains the critics and updates their statistics. "frozen" and "target" read the online and the target
# parameters, and neither propagates a gradient to them nor changes a statistic.
CriticMode = Literal["online", "frozen", "target"]


class ActorCriticLoss(LossModule):
    """Holds tensors only in its ``*_params`` groups; `actor_network` and `qvalue_network` are called with those.

    A parameter belongs to the group of the loss that trains it, so that one optimizer per group steps it once.
    The exception is ``shared_params``, which repeats the actor's tensors that the critics read, to give them targets.
    """

    actor_network: TensorDictModuleBase
    actor_network_params: ParameterGroup
    qvalue_network: TensorDictModuleBase
    qvalue_network_params: ParameterGroup
    target_qvalue_network_params: ParameterGroup

    def __init__(
        self, actor: Actor, actor_network: TensorDictModuleBase, critic: adapters.AdaptedCritic, delay_qvalue: bool
    ) -> None:
        super().__init__()
        self.delay_qvalue, self.num_qvalue_nets = delay_qvalue, critic.critic.num_critics
        self.has_builtin_networks = adapters.are_builtin_networks(actor_network, critic.network)
        # As in TorchRL, the networks are not submodules: their tensors would be listed twice.
        self.__dict__.update(
            actor_network=actor_network,
            qvalue_network=critic.network,
            _actor=actor,
            _critic=critic.critic,
            _shared_image_encoder=adapters.find_shared_image_encoder(actor_network, critic.network),
        )
        critic_names = {id(tensor): name for name, tensor in critic.critic_params.items()}
        # Maps the name of each actor parameter that the critic loss trains to its name in the critic.
        self._critic_trained_names = {
            name: critic_names[id(parameter)]
            for name, parameter in actor_network.named_parameters(remove_duplicate=False)
            if id(parameter) in critic_names
        }
        self._critic_buffer_names = tuple(name for name, _ in critic.network.named_buffers(remove_duplicate=False))
        self._mutable_actor_buffers = adapters.find_mutable_buffers(actor_network)
        self._mutable_critic_buffers = adapters.find_mutable_buffers(critic.network)

        actor_params = get_named_tensors(actor_network)
        actor_params = {name: value for name, value in actor_params.items() if name not in self._critic_trained_names}
        self._register_group("actor_network", actor_params, has_target=False)
        self._register_group("qvalue_network", critic.critic_params, has_target=delay_qvalue)
        if critic.shared_params:
            self._register_group("shared", critic.shared_params, has_target=delay_qvalue)
        self._has_lazy_layers = any(map(is_lazy, get_named_tensors(self).values()))
        self._set_critic_batch_size()

    def train(self, mode: bool = True) -> Self:
        self.actor_network.train(mode)
        self.qvalue_network.train(mode)
        return super().train(mode)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # LossModule's override lacks `remove_duplicate`, which `functional_call` passes.
        return nn.Module.named_parameters(self, prefix, recurse, remove_duplicate)

    def _call_actor(
        self, batch: TensorDictBase, noise: Tensor | None, update_running_stats: bool
    ) -> tuple[TensorDictBase, Tensor]:
        """Return a copy of `batch` with a newly sampled action, and its log-probability."""
        params = self._get_params("actor_network")
        if self._critic_trained_names:
            critic_params = self._get_params("qvalue_network")
            params |= {name: critic_params[source].detach() for name, source in self._critic_trained_names.items()}
        if not update_running_stats:
            params |= {name: params[name].clone() for name in self._mutable_actor_buffers}
        batch = batch.copy()
        action, log_prob = call_with_params(self.actor_network, params, self._actor.sample_action, batch, noise)
        adapters.set_action(batch, action, self.tensor_keys.action, self.actor_network.dist_sample_keys)
        return batch, log_prob

    def _call_critic(
        self, batch: TensorDictBase, mode: CriticMode, norm_batch: TensorDictBase | None = None, mean_only: bool = False
    ) -> Tensor:
        """Return the ``[N, *batch, M]`` quantiles in scaled reward units."""
        params, shared = self._get_params("qvalue_network"), self._get_params("shared")
        read_only = shared if mode == "online" else params | shared
        targets = (
            self._get_params("target_qvalue_network") | self._get_params("target_shared") if mode == "target" else {}
        )
        for name, tensor in read_only.items():
            if name not in self._critic_buffer_names:
                params[name] = targets[name] if name in targets else tensor.detach()
            else:  # TorchRL's updaters never update target buffers, so every mode reads the online ones.
                params[name] = tensor.clone() if name in self._mutable_critic_buffers else tensor
        return self._critic.compute_quantiles(
            params, batch, norm_batch, update_running_stats=mode == "online", mean_only=mean_only
        )

    def _share_image_features(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Return the batches for the critic loss and the actor loss, so that shared convolutions run only once."""
        if self._shared_image_encoder is None:
            return batch, batch
        params = self._get_params("qvalue_network")
        return call_with_params(self.qvalue_network, params, self._shared_image_encoder.attach_image_features, batch)

    @torch.no_grad()
    def _materialize_lazy_layers(self, batch: TensorDictBase) -> None:
        batch = self.actor_network(batch.copy())
        params = self._get_params("qvalue_network") | self._get_params("shared")
        if hasattr(self._critic, "materialize"):
            self._critic.materialize(params, batch)
        for name, target in (self._get_params("target_qvalue_network") | self._get_params("target_shared")).items():
            if target.shape != params[name].shape:
                target.data = params[name].detach().clone()
        self._has_lazy_layers = False
        self._set_critic_batch_size()

    def _get_params(self, name: str) -> dict[str, Tensor]:
        group = self._modules.get(f"{name}_params")
        return {} if group is None else group.get_tensors()

    def _register_group(self, name: str, tensors: dict[str, Tensor], has_target: bool) -> None:
        # `convert_to_functional` would wrap the buffers in new objects, which unties them from the network's.
        setattr(self, f"{name}_params", ParameterGroup.from_tensors(tensors))
        if has_target:
            targets = {key: tensor.data.clone() for key, tensor in tensors.items()}
            setattr(self, f"target_{name}_params", ParameterGroup.from_tensors(targets))
        self._has_update_associated[name] = not has_target

    def _set_critic_batch_size(self) -> None:
        """Make ``qvalue_network_params[n]`` the tensors of a user's critic n, as in TorchRL."""
        stacked_names = set(getattr(self._critic, "stacked_names", ()))
        if not self._has_lazy_layers and stacked_names >= set(self._get_params("qvalue_network")):
            for name, group in self.named_children():
                if name.endswith("qvalue_network_params"):
                    group.batch_size = [self.num_qvalue_nets]

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        if hasattr(self._critic, "out_key"):  # `set_keys` calls this method.
            self._critic.out_key = self.tensor_keys.state_action_value
        super()._forward_value_estimator_keys(**kwargs)

    def _make_vmap(self) -> None:
        """Do nothing: `set_vmap_randomness` calls this, but the critics always draw independent dropout masks."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(key.startswith(prefix) and ".parts." in key for key in state_dict):
            for name, group in self.named_children():
                if isinstance(group, ParameterGroup):
                    network = self.actor_network if name == "actor_network_params" else self.qvalue_network
                    _migrate_encoders(state_dict, f"{prefix}{name}.", group, network)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _migrate_encoders(state_dict: dict[str, Any], prefix: str, group: ParameterGroup, network: nn.Module) -> None:
    """Apply the encoders' migrations to the entries of `group`, which load without passing through `network`."""
    entries = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
    saved_names, expected_names = set(entries), group.get_tensors()
    for name, module in network.named_modules(remove_duplicate=False):
        if isinstance(module, ObservationEncoder):
            module.migrate_state_dict(entries, f"{name}.")
    state_dict.update(
        {prefix + name: entries[name] for name in entries if name in saved_names or name in expected_names}
    )

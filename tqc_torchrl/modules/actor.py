"""The policy network: a Gaussian that is squashed onto the action box."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast, get_args

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear
from torchrl.data import Bounded, Composite
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import TanhNormal

from tqc_torchrl import defaults
from tqc_torchrl.functional import squashed_gaussian
from tqc_torchrl.layer_options import Activation, ActorNorm
from tqc_torchrl.modules.action_box import ActionBox, ActionSpec, get_batch_shape
from tqc_torchrl.modules.encoder import (
    BackboneLike,
    ObservationEncoder,
    apply_backbone,
    make_backbone,
    make_encoder,
    read_encoder_inputs,
)
from tqc_torchrl.modules.interfaces import ActionSample, Backbone
from tqc_torchrl.modules.layers import (
    ACTIVATIONS,
    append_block_sizes,
    apply_hidden_layers,
    disable_autocast,
    normalize_weight_,
    parse_key,
    parse_sizes,
    validate_choice,
)
from tqc_torchrl.modules.numpy_policy import ArrayPolicy, NumpyPolicy
from tqc_torchrl.modules.recurrent import get_memory
from tqc_torchrl.specs import ObservationSpec


class Actor(TensorDictModuleBase):
    """The module that `make_actor` builds. It samples unless TorchRL's exploration type is deterministic."""

    def __init__(
        self,
        encoder: Any,
        box: ActionBox,
        hidden_sizes: Sequence[int],
        action_key: NestedKey = "action",
        trains_encoder: bool = False,
        norm: ActorNorm = "none",
        activation: Activation = "relu",
        backbone: BackboneLike | None = None,
        residual_blocks: int = 0,
    ) -> None:
        super().__init__()
        validate_choice("The actor's norm", norm, get_args(ActorNorm))
        validate_choice("activation", activation, ACTIVATIONS)
        self.encoder, self.box, self.norm, self.activation = encoder, box, norm, activation
        self.hidden_sizes, self.residual_blocks = parse_sizes("hidden_sizes", hidden_sizes), residual_blocks
        self.detaches_features = not trains_encoder and any(True for _ in encoder.parameters())
        self.backbone, feature_size = make_backbone(backbone, encoder.feature_size)
        sizes = [feature_size, *append_block_sizes(self.hidden_sizes, residual_blocks), 2 * box.size]
        self.layers: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.norms: Any = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:-1] if norm == "layer")
        for layer in self.layers[: len(self.norms)]:
            normalize_weight_(cast(Tensor, layer.weight))
        self.in_keys, self.out_keys = list(encoder.in_keys), [parse_key(action_key)]
        # TorchRL's losses read these two attributes.
        self.dist_sample_keys, self.log_prob_keys = list(self.out_keys), ["action_log_prob"]

    @property
    def spec(self) -> Composite:
        low, high = self.box.low.view(self.box.shape), self.box.high.view(self.box.shape)
        action = Bounded(low, high, self.box.shape, device=low.device, dtype=self.layers[-1].weight.dtype)
        # With a policy_device, TorchRL's Collector fails on a spec that has no None entry.
        return Composite({self.out_keys[0]: action, self.log_prob_keys[0]: None})

    @property
    def noise_size(self) -> int:
        return self.box.size

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        observations = [tensordict[key] for key in self.in_keys]
        is_random = exploration_type() in (None, ExplorationType.RANDOM)
        return tensordict.set(self.out_keys[0], self.sample(observations)[0] if is_random else self.act(observations))

    def act(self, observations: Sequence[Tensor], noise: Tensor | None = None) -> Tensor:
        """Return the action for standard normal `noise`, or the deterministic action if it is None."""
        if noise is None:
            return self.box.from_unit(self._compute_outputs(observations)[..., : self.box.size].tanh())
        mean, log_std = self.compute_gaussian(observations)
        return self.box.from_unit(torch.addcmul(mean, log_std.exp(), noise).tanh())

    def sample(self, observations: Sequence[Tensor], noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a reparameterized action and its log-probability on [-1, 1]. `noise` is drawn if it is None."""
        mean, log_std = self.compute_gaussian(observations)
        if noise is None:
            noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        unit_action, log_prob = squashed_gaussian(mean, log_std, noise)
        return self.box.from_unit(unit_action), log_prob

    def sample_action(self, batch: TensorDictBase, noise: Tensor | None) -> ActionSample:
        return ActionSample(*self.sample(read_encoder_inputs(self.encoder, batch), noise))

    def compute_gaussian(self, observations: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean and log standard deviation before the tanh, from one tensor per entry of `in_keys`."""
        mean, log_std = self._compute_outputs(observations).chunk(2, -1)
        return mean, log_std.clamp(*defaults.LOG_STD_RANGE)

    def get_dist(self, tensordict: TensorDictBase) -> TanhNormal:
        """Return the action distribution in the env's units, as TorchRL's losses expect."""
        mean, log_std = self.compute_gaussian([tensordict[key] for key in self.in_keys])
        shape = self.box.shape
        mean, std = mean.reshape(mean.shape[:-1] + shape), log_std.exp().reshape(mean.shape[:-1] + shape)
        low, high = self.box.low.view(shape), self.box.high.view(shape)
        return TanhNormal(mean, std, low=low, high=high, event_dims=len(shape))

    def get_architecture(self) -> dict[str, Any] | None:
        """Return the settings from which `make_actor` rebuilds this actor, or None if it cannot."""
        if type(self) is not Actor or type(self.encoder) is not ObservationEncoder:
            return None
        return {
            "hidden_sizes": self.hidden_sizes,
            "residual_blocks": int(self.residual_blocks),
            "norm": self.norm,
            "activation": self.activation,
            "normalize": self.encoder.normalize,
            "damp_rare": self.encoder.damp_rare,
            "shape": self.box.shape,
            "custom_backbone": self.backbone is not None,
            "recurrent_size": getattr(get_memory(self), "feature_size", 0),
        }

    def create_numpy_policy(self) -> ArrayPolicy:
        """Return `act` as a fast function of NumPy arrays. Create it again after the weights or statistics change."""
        if self.get_architecture() is None or self.backbone is not None or self.encoder.get_image_encoders():
            return self._act_on_arrays
        return NumpyPolicy(self.encoder, self.layers, self.norms, self.activation, self.box, self.residual_blocks)

    @torch.inference_mode()
    def _act_on_arrays(self, observations: Sequence[np.ndarray], noise: np.ndarray | None = None) -> np.ndarray:
        weight = self.layers[-1].weight
        tensors = [torch.from_numpy(np.require(array, None, ["C", "W"])).to(weight.device) for array in observations]
        return self.act(tensors, None if noise is None else weight.new_tensor(noise)).cpu().numpy()

    def _compute_outputs(self, observations: Sequence[Tensor]) -> Tensor:
        # Functional calls avoid the overhead of Module.__call__, which dominates for small batches.
        *hidden_layers, output_layer = self.layers
        output_weight = output_layer.weight
        features = self.encoder.forward(*observations).to(output_weight)
        features = apply_backbone(self.backbone, features.detach() if self.detaches_features else features)
        norms = list(self.norms)

        def apply_layer(index: int, features: Tensor) -> Tensor:
            features = linear(features, hidden_layers[index].weight, hidden_layers[index].bias)
            if norms:
                norm = norms[index]
                features = layer_norm(features.to(output_weight.dtype), features.shape[-1:], norm.weight, norm.bias)
            return ACTIVATIONS[self.activation](features)

        features = apply_hidden_layers(apply_layer, features, len(hidden_layers), self.residual_blocks)
        with disable_autocast(features):
            return linear(features.to(output_weight.dtype), output_weight, output_layer.bias)


def make_actor(
    observation_spec: ObservationSpec | Backbone,
    action_spec: ActionSpec,
    *,
    hidden_sizes: Sequence[int] = defaults.ACTOR_HIDDEN,
    residual_blocks: int = 0,
    action_key: NestedKey = "action",
    trains_encoder: bool = False,
    norm: ActorNorm = "none",
    activation: Activation = "relu",
    backbone: BackboneLike | None = None,
) -> Actor:
    """Build a squashed Gaussian policy whose support is exactly the action box.

    Each spec is a TorchRL spec, a Gymnasium space or a size. Pass an `ObservationEncoder` as `observation_spec` to
    share it with the critic, whose loss then trains it; set `trains_encoder` if no critic shares it.
    `backbone` is a module, or a function of the feature size that builds one, between the encoder and the hidden
    layers. With ``norm="layer"``, layer normalization precedes each `activation`.
    `residual_blocks` follow the hidden layers. Each has two layers, of 4 and 1 times the last of `hidden_sizes`.

    >>> from tensordict import TensorDict
    >>> actor = make_actor(3, Bounded(0.0, 100.0, (2,)))
    >>> actor(TensorDict(observation=torch.zeros(5, 3), batch_size=[5]))["action"].shape
    torch.Size([5, 2])
    """
    encoder = make_encoder(observation_spec)
    box = ActionBox(action_spec, get_batch_shape(observation_spec))
    trains_encoder = trains_encoder or encoder is not observation_spec
    return Actor(encoder, box, hidden_sizes, action_key, trains_encoder, norm, activation, backbone, residual_blocks)


def call_policy(policy: TensorDictModuleBase, observations: Sequence[Tensor], batch_shape: Sequence[int]) -> Tensor:
    """Return the action of any TensorDict policy, from one tensor per entry of its `in_keys`."""
    return policy(TensorDict(dict(zip(policy.in_keys, observations, strict=True)), batch_shape))["action"]

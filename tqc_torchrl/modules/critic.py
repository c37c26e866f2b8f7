"""An ensemble of quantile critics with stacked weights, so that each layer is one batched matrix product."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError
from tqc_torchrl.layer_options import Activation, CriticNorm
from tqc_torchrl.modules.action_box import ActionBox, ActionSpec, get_batch_shape
from tqc_torchrl.modules.encoder import BackboneLike, apply_backbone, make_backbone, make_encoder, read_encoder_inputs
from tqc_torchrl.modules.interfaces import Backbone
from tqc_torchrl.modules.layers import (
    ACTIVATIONS,
    EnsembleBatchNorm,
    EnsembleFlooredBatchNorm,
    EnsembleLayerNorm,
    EnsembleLinear,
    append_block_sizes,
    apply_hidden_layers,
    disable_autocast,
    normalize_weight_,
    parse_key,
    parse_sizes,
    validate_choice,
)
from tqc_torchrl.modules.parameters import call_with_params
from tqc_torchrl.rollouts import MASK
from tqc_torchrl.specs import ObservationSpec

_NORM_CLASSES = {
    "none": None,
    "layer": EnsembleLayerNorm,
    "batch": EnsembleBatchNorm,
    "floored_batch": EnsembleFlooredBatchNorm,
}

# From this feature size on, the unused observation gradient costs more than the extra product that avoids it.
_MIN_SPLIT_FEATURE_SIZE = 100
# The running variance of a rarely active input decays to 0. In a batch of 256 rows, no value exceeds this bound.
_MAX_NORMALIZED_INPUT = 16.0


class QuantileEnsemble(nn.Module):
    """The network inside `QuantileCritic`: observation tensors and an action to ``[*batch, N, M]``."""

    def __init__(
        self,
        encoder: Any,
        box: ActionBox,
        num_critics: int,
        num_quantiles: int,
        hidden_sizes: Sequence[int],
        norm: CriticNorm,
        activation: Activation,
        backbone: BackboneLike | None,
        residual_blocks: int,
        input_norm: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.box, self.num_critics = encoder, box, num_critics
        self.norm, self.activation, self.residual_blocks = norm, activation, residual_blocks
        hidden_sizes = append_block_sizes(hidden_sizes, residual_blocks)
        self.backbone, feature_size = make_backbone(backbone, encoder.feature_size)
        sizes = [feature_size + box.size, *hidden_sizes, num_quantiles]
        self.layers: Any = nn.ModuleList(EnsembleLinear(num_critics, *pair) for pair in pairwise(sizes))
        norm_class = _NORM_CLASSES[norm]
        self.norms: Any = nn.ModuleList(norm_class(num_critics, size) for size in hidden_sizes if norm_class)
        input_norm_class = EnsembleFlooredBatchNorm if norm == "floored_batch" else EnsembleBatchNorm
        self.input_norm = input_norm_class(num_critics, sizes[0], _MAX_NORMALIZED_INPUT) if input_norm else None
        for layer in self.layers[: len(self.norms)]:
            normalize_weight_(cast(Tensor, layer.weight))

    def forward(
        self,
        *inputs: Tensor,
        mean_only: bool = False,
        norm_batch: Sequence[Tensor] = (),
        update_running_stats: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Compute the quantiles or, with `mean_only`, each critic's mean as a single quantile.

        Batch normalization uses its running statistics unless `norm_batch` holds a second set of inputs. It then
        uses the statistics of both sets together and, with `update_running_stats`, tracks them. They exclude
        the rows of each set where `mask` is false.
        """
        row_weights = None if mask is None else (mask / mask.float().mean().clamp_min(1e-9)).reshape(-1, 1).repeat(2, 1)
        *hidden_layers, output_layer = self.layers
        dtype = output_layer.weight.dtype
        observation, action = self._encode_inputs(inputs, dtype)
        is_split = action.requires_grad and observation.shape[-1] >= _MIN_SPLIT_FEATURE_SIZE
        norm_options = len(norm_batch) > 0, update_running_stats, row_weights
        if is_split and hidden_layers and not norm_batch and self.input_norm is None:
            features = hidden_layers[0].forward_split(self._expand_rows(observation), self._expand_rows(action))
        else:
            rows = torch.cat([observation, action], -1)
            if norm_batch:
                rows = torch.stack([rows, torch.cat(self._encode_inputs(norm_batch, dtype), -1).detach()])
            features = self._expand_rows(rows)
            features = features if self.input_norm is None else self.input_norm(features, *norm_options)
            features = hidden_layers[0](features) if hidden_layers else features

        def apply_layer(index: int, features: Tensor) -> Tensor:
            features = hidden_layers[index](features) if index else features
            return ACTIVATIONS[self.activation](self.norms[index](features, *norm_options) if self.norms else features)

        features = apply_hidden_layers(apply_layer, features, len(hidden_layers), self.residual_blocks)
        features = (features[:, : action.shape[:-1].numel()] if norm_batch else features).to(dtype)
        with disable_autocast(features):
            quantiles = output_layer.forward_mean(features) if mean_only else output_layer(features)
        return quantiles.reshape(self.num_critics, *action.shape[:-1], quantiles.shape[-1]).movedim(0, -2)

    def _encode_inputs(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        *observations, action = inputs
        features = apply_backbone(self.backbone, self.encoder(*observations).to(dtype))
        return features.to(dtype), self.box.to_unit(action).to(dtype)

    def _expand_rows(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, rows.shape[-1]).expand(self.num_critics, -1, -1)


class QuantileCritic(TensorDictModule):
    """N critics with M quantiles each. It writes ``[*batch, N, M]`` under `out_key`.

    Each spec is a TorchRL spec, a Gymnasium space or a size; `observation_spec` may also be a shared
    `ObservationEncoder`. Actions are given in the env's units and rescaled to [-1, 1] internally.
    `backbone` is a module, or a function of the feature size that builds one, which all N critics apply to the
    encoded observation. `norm` precedes each `activation`. `TQCLoss` trains ``norm="batch"`` on (s, a) and (s', a')
    together (Bhatt et al., 2024, arXiv 1902.05605); every other call uses the running statistics.
    ``norm="floored_batch"`` bounds that pass's variance from below, which limits the effect of rare states.
    `residual_blocks` follow the hidden layers. Each has two layers, of 4 and 1 times the last of `hidden_sizes`.
    `input_norm` batch-normalizes the encoded observation and the action, with a learned gain per feature.
    Leave it off if the actor shares a trainable encoder, whose features would stay too small for the actor.

    >>> from tensordict import TensorDict
    >>> critic = QuantileCritic(3, 2, num_critics=2, hidden_sizes=(64, 64))
    >>> batch = TensorDict(observation=torch.zeros(8, 3), action=torch.zeros(8, 2), batch_size=[8])
    >>> critic(batch)["state_action_value"].shape
    torch.Size([8, 2, 25])
    """

    def __init__(
        self,
        observation_spec: ObservationSpec | Backbone,
        action_spec: ActionSpec,
        *,
        num_critics: int = defaults.NUM_CRITICS,
        num_quantiles: int = defaults.NUM_QUANTILES,
        hidden_sizes: Sequence[int] = defaults.CRITIC_HIDDEN,
        residual_blocks: int = 0,
        norm: CriticNorm = "none",
        input_norm: bool = False,
        activation: Activation = "relu",
        backbone: BackboneLike | None = None,
        action_key: NestedKey = "action",
        out_key: NestedKey = "state_action_value",
    ) -> None:
        num_critics, num_quantiles = parse_sizes("num_critics and num_quantiles", (num_critics, num_quantiles))
        hidden_sizes = parse_sizes("hidden_sizes", hidden_sizes)
        validate_choice("The critic's norm", norm, _NORM_CLASSES)
        validate_choice("activation", activation, ACTIVATIONS)
        if norm != "none" and not hidden_sizes:
            raise InputError(f"norm={norm!r} requires a hidden layer, but hidden_sizes is empty.")
        encoder = make_encoder(observation_spec)
        box = ActionBox(action_spec, get_batch_shape(observation_spec))
        network = QuantileEnsemble(
            encoder,
            box,
            num_critics,
            num_quantiles,
            hidden_sizes,
            norm,
            activation,
            backbone,
            residual_blocks,
            input_norm,
        )
        super().__init__(network, in_keys=[*encoder.in_keys, parse_key(action_key)], out_keys=[parse_key(out_key)])
        self.num_critics, self.num_quantiles = num_critics, num_quantiles

    def compute_quantiles(
        self,
        params: Mapping[str, Tensor],
        batch: TensorDictBase,
        norm_batch: TensorDictBase | None = None,
        *,
        update_running_stats: bool = False,
        mean_only: bool = False,
    ) -> Tensor:
        """Return the ``[N, *batch, M]`` quantiles under the parameters and buffers in `params`."""
        network = self.module
        has_batch_norm = network.norm in ("batch", "floored_batch") or network.input_norm is not None
        norm_inputs = self._read_inputs(norm_batch) if norm_batch is not None and has_batch_norm else ()
        options: dict[str, Any] = {
            "mean_only": mean_only,
            "norm_batch": norm_inputs,
            "update_running_stats": update_running_stats,
        }
        if norm_batch is not None and norm_inputs:  # Of (s, a) and (s', a'), only the former has the mask.
            options["mask"] = batch.get(MASK, norm_batch.get(MASK, None))
        return call_with_params(self, params, network, *self._read_inputs(batch), **options).movedim(-2, 0)

    def _read_inputs(self, batch: TensorDictBase) -> tuple[Tensor, ...]:
        return *read_encoder_inputs(self.module.encoder, batch), batch[self.in_keys[-1]]

"""Ensemble layers, activation functions and helpers that the actor and the critic have in common."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor, nn

from tqc_torchrl.errors import InputError

# Each function may overwrite its input.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "elu": nn.functional.elu,
    "gelu": nn.functional.gelu,
    "silu": nn.functional.silu,
    "tanh": torch.tanh,
    "mish": nn.functional.mish,
    "leaky_relu": nn.functional.leaky_relu,
}
NORM_EPSILON = 1e-5
_BLOCK_EXPANSION = 4

Features = TypeVar("Features", Tensor, np.ndarray)


class EnsembleLinear(nn.Module):
    """N independent linear layers: ``[N, rows, in_features]`` to ``[N, rows, out_features]``."""

    def __init__(self, ensemble_size: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(ensemble_size, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(ensemble_size, 1, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # The default of torch.nn.Linear.
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, features: Tensor) -> Tensor:
        return torch.bmm(features, self.weight).add_(self.bias)

    def forward_split(self, left: Tensor, right: Tensor) -> Tensor:
        """Apply the layer to the concatenation of two inputs, so that backward can skip one without gradient."""
        left_weight, right_weight = self.weight.split([left.shape[-1], right.shape[-1]], 1)
        return torch.bmm(left, left_weight).add_(torch.bmm(right, right_weight)).add_(self.bias)

    def forward_mean(self, features: Tensor) -> Tensor:
        """Return the mean over the output features, at the cost of computing a single one."""
        return (features * self.weight.mean(-1).unsqueeze(1)).sum(-1, keepdim=True) + self.bias.mean(-1, keepdim=True)


class EnsembleLayerNorm(nn.Module):
    """Layer normalization of ``[N, rows, feature_size]``, with an affine transform per ensemble member."""

    def __init__(self, ensemble_size: int, feature_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(ensemble_size, 1, feature_size))
        self.bias = nn.Parameter(torch.zeros(ensemble_size, 1, feature_size))

    def forward(
        self, features: Tensor, use_batch_stats: bool, update_running_stats: bool, row_weights: Tensor | None = None
    ) -> Tensor:
        weight = self.weight
        normalized = nn.functional.layer_norm(features.to(weight.dtype), features.shape[-1:], eps=NORM_EPSILON)
        return torch.addcmul(self.bias, normalized, weight)


class EnsembleBatchNorm(EnsembleLayerNorm):
    """Batch normalization of ``[N, rows, feature_size]``, with statistics per ensemble member.

    With `max_value`, the normalized features are clamped to that magnitude.
    """

    mean: Tensor
    variance: Tensor
    mean_momentum, variance_momentum, variance_floor = 0.1, 0.1, 0.0

    def __init__(self, ensemble_size: int, feature_size: int, max_value: float | None = None) -> None:
        super().__init__(ensemble_size, feature_size)
        self.max_value = max_value
        self.register_buffer("mean", torch.zeros(ensemble_size, 1, feature_size))
        self.register_buffer("variance", torch.ones(ensemble_size, 1, feature_size))

    def forward(
        self, features: Tensor, use_batch_stats: bool, update_running_stats: bool, row_weights: Tensor | None = None
    ) -> Tensor:
        """`row_weights`, ``[rows, 1]`` with a mean of 1, weigh the batch statistics."""
        weight = self.weight
        features = features.to(weight.dtype)
        if use_batch_stats:
            # On a CPU, two means are several times faster than torch.var_mean.
            mean = _average_rows(features, row_weights)
            centered = features - mean
            # The variance's gradient with respect to the mean is 0, and computing it takes another pass.
            variance = _average_rows((features - mean.detach()).square(), row_weights)
            running_variance = self.variance.lerp(variance.detach(), self.variance_momentum)
            variance = torch.maximum(variance, self.variance_floor * running_variance)
            if update_running_stats and self.training:
                # vmap has no batching rule for the in-place lerp_.
                self.mean.copy_(self.mean.lerp(mean.detach(), self.mean_momentum))
                self.variance.copy_(running_variance)
        else:
            centered, variance = features - self.mean, self.variance
        inverse_std = (variance + NORM_EPSILON).rsqrt()
        if self.max_value is None:
            return torch.addcmul(self.bias, centered, weight * inverse_std)
        return torch.addcmul(self.bias, (centered * inverse_std).clamp(-self.max_value, self.max_value), weight)


class EnsembleFlooredBatchNorm(EnsembleBatchNorm):
    """Batch normalization whose variance is at least `variance_floor` times the running variance.

    A rare state can dominate a feature's variance. Without a floor, every batch that lacks such a state amplifies
    that feature, which shifts the values and the targets of all its rows.
    """

    # An ordinary batch stays above this floor, and a few dozen batches without the rare state do not remove it.
    variance_floor, variance_momentum = 0.75, 0.03


def _average_rows(values: Tensor, row_weights: Tensor | None) -> Tensor:
    return (values if row_weights is None else values * row_weights).mean(1, keepdim=True)


def append_block_sizes(hidden_sizes: Sequence[int], block_count: int) -> tuple[int, ...]:
    """Return `hidden_sizes`, followed by the sizes of the two layers of each residual block."""
    if not isinstance(block_count, Integral) or block_count < 0 or (block_count and not hidden_sizes):
        raise InputError(
            f"residual_blocks must be an integer of at least 0, and requires a hidden layer; got {block_count} "
            f"with hidden_sizes={tuple(hidden_sizes)}."
        )
    return *hidden_sizes, *(hidden_sizes[-1] * factor for _ in range(block_count) for factor in (_BLOCK_EXPANSION, 1))


def apply_hidden_layers(
    apply_layer: Callable[[int, Features], Features], features: Features, layer_count: int, block_count: int
) -> Features:
    """Call `apply_layer(index, features)` for each hidden layer. The last ``2 * block_count`` form residual blocks.

    Their output is scaled to a root mean square of 1, because each block adds to its magnitude.
    """
    first_block_index = layer_count - 2 * block_count
    for index in range(first_block_index):
        features = apply_layer(index, features)
    for index in range(first_block_index, layer_count, 2):
        features = features + apply_layer(index + 1, apply_layer(index, features))
    return features * ((features * features).mean(-1)[..., None] + NORM_EPSILON) ** -0.5 if block_count else features


@torch.no_grad()
def normalize_weight_(weight: Tensor) -> None:
    """Rescale each unit's incoming weights, which are on axis 1 of `nn.Linear` and `EnsembleLinear`, to norm 1."""
    weight.mul_(weight.square().sum(1, keepdim=True).clamp_min_(torch.finfo(weight.dtype).tiny).rsqrt_())


def disable_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Disable autocast on the device of `tensor`. Output layers need more than bfloat16's 8 significant bits."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def parse_sizes(name: str, sizes: Iterable[int]) -> tuple[int, ...]:
    """Return `sizes`, which may be a Hydra `ListConfig`, as a tuple of positive Python integers."""
    if not isinstance(sizes, Iterable) or not all(isinstance(size, Integral) and size >= 1 for size in sizes):
        raise InputError(f"{name} must be integers of at least 1, got {sizes}.")
    return tuple(map(int, sizes))


def validate_choice(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def parse_key(key: NestedKey | Iterable[str]) -> NestedKey:
    """Return `key`, which may be a list from a config file, as a TensorDict key."""
    return key if isinstance(key, str) else unravel_key(tuple(key))

"""The actor's forward pass in NumPy. For a few observations, it avoids PyTorch's per-operation overhead."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tqc_torchrl import defaults
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.encoder import NormalizedVectorEncoder, ObservationEncoder, OneHotEncoder
from tqc_torchrl.modules.layers import ACTIVATIONS, NORM_EPSILON, apply_hidden_layers


class ArrayPolicy(Protocol):
    def __call__(self, observations: Sequence[np.ndarray], noise: np.ndarray | None = None) -> np.ndarray:
        """Map one array per observation key, and ``[*batch, action_size]`` noise or None, to the action."""


class NumpyPolicy:
    """A snapshot of an actor with vector and one-hot fields. Constants are arrays: NumPy converts scalars slowly."""

    def __init__(
        self,
        encoder: ObservationEncoder,
        layers: Iterable[Any],
        norms: Iterable[Any],
        activation: str,
        box: ActionBox,
        residual_blocks: int,
    ) -> None:
        *hidden_layers, output_layer = layers
        self._output_weight, self._output_bias = _copy_array(output_layer.weight).T, _copy_array(output_layer.bias)
        dtype = self._output_bias.dtype
        self._field_encoders = [_convert_field_encoder(module, dtype) for module in encoder.field_encoders]
        self._field_sizes = [field.size for field in encoder.fields]
        self._first_field_ndim = len(encoder.fields[0].shape)
        self._hidden_layers, self._residual_blocks = [], residual_blocks
        for layer, norm in zip_longest(hidden_layers, norms):
            weight, bias = _copy_array(layer.weight), _copy_array(layer.bias)
            affine = None if norm is None else (_copy_array(norm.weight), _copy_array(norm.bias))
            if affine is not None:  # Fold the mean subtraction of layer normalization into the weights.
                averaging = np.full(len(bias), 1 / len(bias), dtype)
                weight -= averaging.dot(weight)
                bias -= averaging.dot(bias)
            self._hidden_layers.append((weight.T, bias, affine, np.zeros_like(bias)))
        self._activation = None if activation == "relu" else ACTIVATIONS[activation]
        self._min_log_std, self._max_log_std = (np.full(box.size, bound, dtype) for bound in defaults.LOG_STD_RANGE)
        self._center, self._half_range, self._low, self._high = map(
            _copy_array, (box.center, box.half_range, box.low, box.high)
        )
        self._action_shape, self._action_size = box.shape, box.size

    def __call__(self, observations: Sequence[np.ndarray], noise: np.ndarray | None = None) -> np.ndarray:
        first = observations[0]
        # A single observation is processed as a vector, which needs no broadcasting.
        is_single = first.size == self._field_sizes[0]
        encoded = [
            encode(array.ravel() if is_single else array.reshape(-1, size))
            for encode, array, size in zip(self._field_encoders, observations, self._field_sizes, strict=True)
        ]
        features = encoded[0] if len(encoded) == 1 else np.concatenate(encoded, -1)
        features = apply_hidden_layers(self._apply_layer, features, len(self._hidden_layers), self._residual_blocks)
        outputs = features.dot(self._output_weight)
        outputs += self._output_bias
        action = outputs[..., : self._action_size]
        if noise is not None:
            log_std = np.minimum(np.maximum(outputs[..., self._action_size :], self._min_log_std), self._max_log_std)
            action += np.exp(log_std) * noise.reshape(action.shape)
        action = np.minimum(np.maximum(np.tanh(action) * self._half_range + self._center, self._low), self._high)
        return action.reshape(first.shape[: first.ndim - self._first_field_ndim] + self._action_shape)

    def _apply_layer(self, index: int, features: np.ndarray) -> np.ndarray:
        weight, bias, affine, zeros = self._hidden_layers[index]
        features = features.dot(weight)
        features += bias
        if affine is not None:
            square_sum = float(features.dot(features)) if features.ndim == 1 else np.vecdot(features, features)[:, None]
            features *= (square_sum / len(bias) + NORM_EPSILON) ** -0.5
            features *= affine[0]
            features += affine[1]
        if self._activation is None:
            return np.maximum(features, zeros)
        return self._activation(torch.from_numpy(features)).numpy()


def _convert_field_encoder(module: Any, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    if isinstance(module, OneHotEncoder):
        element, value = _copy_array(module.element), _copy_array(module.value)
        return lambda values: (values[..., element] == value).astype(dtype)
    if not isinstance(module, NormalizedVectorEncoder):
        return lambda values: values.astype(dtype, copy=False)
    precise_mean, inverse_scale = _copy_array(module.mean), _copy_array(module.inverse_scale)
    mean, maximum = precise_mean.astype(dtype), np.full_like(inverse_scale, module.max_value)
    minimum = -maximum

    def normalize(values: np.ndarray) -> np.ndarray:
        centered = values - (precise_mean if values.dtype.char == "d" else mean)
        return np.minimum(np.maximum(centered * inverse_scale, minimum), maximum).astype(dtype, copy=False)

    return normalize


def _copy_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()

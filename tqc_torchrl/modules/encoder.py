"""Maps the fields of an observation to one feature vector."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from tqc_torchrl.errors import InputError, get_first_line
from tqc_torchrl.modules.interfaces import Backbone
from tqc_torchrl.modules.normalization import ObservationNormalizer
from tqc_torchrl.rollouts import MASK
from tqc_torchrl.specs import Field, ObservationSpec, get_observation_fields, select_fields

# A module from ``[rows, feature_size]`` to ``[rows, any size]``, or a function of `feature_size` that builds one.
BackboneLike: TypeAlias = nn.Module | Callable[[int], nn.Module]


class PrecomputedFeatures(NamedTuple):
    """Passed to `ObservationEncoder.forward` instead of a field whose features are already known."""

    features: Tensor


class ObservationEncoder(nn.Module):
    """Flattens vectors, one-hot encodes discrete fields and applies a convolutional network to images.

    Pass one encoder to both the actor and the critic to share it; only the critic loss then trains it.
    With `normalize`, vectors and images are normalized by the running statistics that `observe` updates.
    `damp_rare` then keeps sparse features, such as contact forces, from being amplified.

    >>> encoder = ObservationEncoder(3)
    >>> encoder(torch.ones(8, 3)).shape
    torch.Size([8, 3])
    """

    def __init__(self, observation_spec: ObservationSpec, *, normalize: bool = False, damp_rare: bool = False) -> None:
        super().__init__()
        self.normalize, self.damp_rare = normalize, damp_rare
        self.fields = get_observation_fields(observation_spec)
        self.field_encoders = nn.ModuleList(_make_field_encoder(field, normalize, damp_rare) for field in self.fields)
        # The batch key for precomputed image features. It must differ from every observation key.
        self._image_features_key = "tqc_image_features"
        while self._image_features_key in [key if isinstance(key, str) else key[0] for key in self.in_keys]:
            self._image_features_key += "_"

    @property
    def in_keys(self) -> list[NestedKey]:
        return [field.key for field in self.fields]

    @property
    def feature_size(self) -> int:
        return sum(encoder.feature_size for encoder in self.field_encoders)  # type: ignore[misc]

    def forward(self, *observations: Tensor | PrecomputedFeatures) -> Tensor:
        features = [
            value.features if isinstance(value, PrecomputedFeatures) else encoder.forward(value)
            for encoder, value in zip(self.field_encoders, observations, strict=True)
        ]
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def observe(self, rollout: TensorDictBase) -> None:
        """Add newly collected observations to the running statistics."""
        update_normalizers(find_normalized_fields([self]), rollout)

    def exclude_fields(self, names: Sequence[str]) -> "ObservationEncoder":
        """Return an encoder without the fields in `names`, which shares this one's weights and statistics."""
        excluded = select_fields(self.fields, names)
        encoder = copy.deepcopy(self, {id(module): module for module in self.field_encoders})
        encoder.fields = get_observation_fields([field for field in self.fields if field not in excluded])
        encoder.field_encoders = nn.ModuleList(
            self.field_encoders[self.fields.index(field)] for field in encoder.fields
        )
        return encoder

    def read_inputs(self, batch: TensorDictBase) -> list[Any]:
        """Return the arguments of `forward`, using the features from `attach_image_features` if `batch` has them."""
        return [
            PrecomputedFeatures(batch[self._image_features_key, field.key])
            if isinstance(encoder, ImageEncoder) and self._image_features_key in batch
            else batch[field.key]
            for field, encoder in zip(self.fields, self.field_encoders, strict=True)
        ]

    def attach_image_features(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Return two copies of `batch` with the image features added: with their gradient, and detached."""
        pairs = zip(self.fields, self.field_encoders, strict=True)
        images = {field.key: encoder(batch[field.key]) for field, encoder in pairs if isinstance(encoder, ImageEncoder)}
        features, key = TensorDict(images, batch.shape), self._image_features_key
        return batch.copy().set(key, features), batch.copy().set(key, features.detach())

    def get_image_encoders(self) -> set[nn.Module]:
        return {encoder for encoder in self.field_encoders if isinstance(encoder, ImageEncoder)}

    def migrate_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Convert the entries under `prefix` from the layout of version 0.2, in place."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}parts.")]:
            state_dict[key.replace(f"{prefix}parts.", f"{prefix}field_encoders.", 1)] = state_dict.pop(key)
        for index, encoder in enumerate(self.field_encoders):
            if isinstance(encoder, ObservationNormalizer | ImageEncoder):
                encoder.complete_state_dict(state_dict, f"{prefix}field_encoders.{index}.")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(key.startswith(f"{prefix}parts.") for key in state_dict):
            self.migrate_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class VectorEncoder(nn.Module):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field_ndim, self.feature_size = len(field.shape), field.size

    def forward(self, values: Tensor) -> Tensor:
        flat = _flatten_field(values, self.field_ndim)
        return flat if flat.is_floating_point() else flat.float()


class NormalizedVectorEncoder(ObservationNormalizer):
    def __init__(self, field: Field, damp_rare: bool) -> None:
        super().__init__(field.size, damp_rare)
        self.field_ndim, self.feature_size = len(field.shape), field.size

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(_flatten_field(values, self.field_ndim))


class OneHotEncoder(nn.Module):
    """Feature i is 1 where the field's element ``element[i]`` equals ``value[i]``."""

    element: Tensor
    value: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field_ndim, self.feature_size = len(field.shape), sum(field.counts)
        values = [start + torch.arange(count) for start, count in zip(field.starts, field.counts, strict=True)]
        self.register_buffer("element", torch.repeat_interleave(torch.tensor(field.counts)))
        self.register_buffer("value", torch.cat(values))

    def forward(self, values: Tensor) -> Tensor:
        return (_flatten_field(values, self.field_ndim).index_select(-1, self.element) == self.value).float()


class ImageEncoder(nn.Module):
    """The convolutions of Mnih et al. (2015), followed by a bounded projection as in Yarats et al. (2019).

    Pixels are mapped to [-0.5, 0.5]: from each channel's typical range with `normalize`, and otherwise from
    [0, 255] for uint8 images and [0, 1] for float images.
    """

    feature_size = 64
    _MIN_SIDE_FOR_LARGE_KERNELS = 36
    _MAX_NORMALIZED_PIXEL = 1e6  # Only prevents overflow: the features are bounded anyway.
    _FROZEN_COUNT = 1e18  # With this sample count, further updates leave the statistics unchanged.

    def __init__(self, field: Field, normalize: bool) -> None:
        super().__init__()
        self.shape, self.channels_last = field.shape, field.channels_last
        self.max_pixel = 255.0 if field.dtype == "uint8" else 1.0
        example = self._to_channels_first(torch.zeros(field.shape))
        first_kernel, second_kernel = (8, 4) if min(example.shape[-2:]) >= self._MIN_SIDE_FOR_LARGE_KERNELS else (4, 3)
        convolutions = nn.Sequential(
            *(nn.Conv2d(example.shape[1], 32, first_kernel, stride=first_kernel // 2), nn.ReLU()),
            *(nn.Conv2d(32, 64, second_kernel, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        )
        projection = nn.Linear(convolutions(example).shape[-1], self.feature_size)
        self.layers = nn.Sequential(*convolutions, projection, nn.LayerNorm(self.feature_size), nn.Tanh())
        self.normalizer = None
        if normalize:
            self.normalizer = ObservationNormalizer(example.shape[1], max_value=self._MAX_NORMALIZED_PIXEL)
            self.normalizer.mean.fill_(self.max_pixel / 2)  # The fixed range applies until the first update.
            self.normalizer.inverse_scale.fill_(2 / self.max_pixel)

    def forward(self, images: Tensor) -> Tensor:
        pixels, weight = self._to_channels_first(images), self.layers[0].weight
        if self.normalizer is None:
            pixels = pixels.to(weight) * (1 / self.max_pixel) - 0.5  # type: ignore[arg-type]
        else:
            pixels = 0.5 * self.normalizer(pixels.movedim(1, -1)).movedim(-1, 1)
        return self.layers(pixels).reshape(*images.shape[: -len(self.shape)], self.feature_size)

    def update(self, images: Tensor, mask: Tensor | None = None) -> None:
        """Add each frame's minimum and maximum per channel, whose mean and deviation describe the typical range."""
        if self.normalizer is not None and images.numel():
            pixels = self._to_channels_first(images)
            extremes = torch.stack([pixels.amin((2, 3)), pixels.amax((2, 3))])
            self.normalizer.update(extremes, None if mask is None else mask.reshape(-1).expand(2, -1))

    def complete_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Version 0.2 did not normalize images: add frozen statistics that reproduce its fixed pixel range."""
        if self.normalizer is not None:
            center = torch.full_like(self.normalizer.mean, self.max_pixel / 2)
            moments = {"count": center.new_tensor(self._FROZEN_COUNT), "mean": center, "variance": center.square()}
            for name, value in moments.items():
                state_dict.setdefault(f"{prefix}normalizer.{name}", value)
            self.normalizer.complete_state_dict(state_dict, f"{prefix}normalizer.")

    def _to_channels_first(self, images: Tensor) -> Tensor:
        """Return ``[rows, channels, height, width]``, in which stacked frames are additional channels."""
        images = images.movedim(-1, -3) if self.channels_last else images
        height, width = images.shape[-2:]
        return images.reshape(-1, math.prod(self.shape) // (height * width), height, width)


def find_normalized_fields(networks: Iterable[nn.Module]) -> list[tuple[NestedKey, Any]]:
    """Return the key and the encoder of each normalized field in `networks`. A shared encoder is listed once."""
    keys = {
        field_encoder: field.key
        for network in networks
        for module in network.modules()
        if isinstance(module, ObservationEncoder) and module.normalize
        for field, field_encoder in zip(module.fields, module.field_encoders, strict=True)
        if hasattr(field_encoder, "update")
    }
    return [(key, field_encoder) for field_encoder, key in keys.items()]


def update_normalizers(normalized_fields: Sequence[tuple[NestedKey, Any]], rollout: TensorDictBase) -> None:
    mask = rollout.get(MASK, None)
    for key, field_encoder in normalized_fields:
        field_encoder.update(rollout[key], mask)


def make_encoder(observation_spec: ObservationSpec | Backbone) -> Any:
    """Return `observation_spec` itself if it is a `Backbone`, and otherwise an `ObservationEncoder` for it."""
    if not isinstance(observation_spec, nn.Module):
        return ObservationEncoder(observation_spec)  # type: ignore[arg-type]
    if not (hasattr(observation_spec, "in_keys") and hasattr(observation_spec, "feature_size")):
        raise InputError(
            f"observation_spec is a {type(observation_spec).__name__} module without in_keys and feature_size. "
            "To apply it to the encoded observation, pass it as backbone."
        )
    return observation_spec


def read_encoder_inputs(encoder: Any, batch: TensorDictBase) -> list[Any]:
    return encoder.read_inputs(batch) if hasattr(encoder, "read_inputs") else [batch[key] for key in encoder.in_keys]


def make_backbone(backbone: BackboneLike | None, feature_size: int) -> tuple[nn.Module | None, int]:
    """Return the backbone module and its output size, which one forward pass in evaluation mode determines."""
    if backbone is None:
        return None, feature_size
    module = backbone(feature_size) if callable(backbone) and not isinstance(backbone, nn.Module) else backbone
    expectation = f"backbone must be, or return, an nn.Module that maps [rows, {feature_size}] to [rows, any size]"
    if not isinstance(module, nn.Module):
        raise InputError(f"{expectation}; got {type(module).__name__}.")
    training_modes = {submodule: submodule.training for submodule in module.modules()}
    example = next(module.parameters(), torch.zeros(()))
    try:
        with torch.no_grad():
            output = module.eval()(torch.zeros(2, feature_size, dtype=example.dtype, device=example.device))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{expectation}: {get_first_line(error) or type(error).__name__}") from error
    finally:
        for submodule, is_training in training_modes.items():
            submodule.training = is_training
    if not isinstance(output, Tensor) or output.shape[:-1] != (2,):
        raise InputError(f"{expectation}; for 2 rows it returned {getattr(output, 'shape', type(output).__name__)}.")
    return module, output.shape[-1]


def apply_backbone(backbone: nn.Module | None, features: Tensor) -> Tensor:
    if backbone is None:
        return features
    output = backbone(features.reshape(-1, features.shape[-1]))
    return output.reshape(*features.shape[:-1], output.shape[-1])


def _make_field_encoder(field: Field, normalize: bool, damp_rare: bool) -> nn.Module:
    if field.is_image:
        return ImageEncoder(field, normalize)
    if field.counts:
        return OneHotEncoder(field)
    return NormalizedVectorEncoder(field, damp_rare) if normalize else VectorEncoder(field)


def _flatten_field(values: Tensor, field_ndim: int) -> Tensor:
    return values.flatten(-field_ndim) if field_ndim else values.unsqueeze(-1)

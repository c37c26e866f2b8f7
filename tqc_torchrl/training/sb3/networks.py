"""Converts sb3-contrib's actor, critics and alpha.

Both libraries give the critics actions in [-1, 1], measure log-probabilities on that box, and clamp the log standard
deviation to [-20, 2]. So the weights need only rearranging, and alpha keeps its meaning for any action bounds.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tqc_torchrl.errors import InputError
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.training.sb3.archive import SavedModel

# Stands for ent_coef=0, since alpha is stored as its logarithm.
MIN_ALPHA = 1e-12
_ACTIVATIONS = {
    f"torch.nn.modules.activation.{name}": "leaky_relu" if name == "LeakyReLU" else name.lower()
    for name in ("ReLU", "ELU", "GELU", "SiLU", "Tanh", "Mish", "LeakyReLU")
}
_FLAT_EXTRACTORS = [f"stable_baselines3.common.torch_layers.{name}Extractor" for name in ("Flatten", "Combined")]
_WEIGHT_NAME = re.compile(r"(actor\.(latent_pi\.\d+|mu|log_std)|critic(_target)?\.qf\d+\.\d+)\.(weight|bias)")


def read_architecture(model: SavedModel) -> dict[str, Any]:
    """Return the `TQCConfig` settings of the networks. Raises `InputError` for a part that has no equivalent."""
    path, options = model.path, model.get_value("policy_kwargs", {})
    if model.get_value("use_sde") or "actor.log_std" in model.weights:
        raise InputError(f"{path} uses gSDE (use_sde=True), whose action distribution cannot be converted.")
    extractor = _parse_class_name(options.get("features_extractor_class", _FLAT_EXTRACTORS[0]))
    if extractor not in _FLAT_EXTRACTORS:
        raise InputError(f"{path} uses the custom features extractor {extractor}, which cannot be converted.")
    activation = _parse_class_name(options.get("activation_fn", "torch.nn.modules.activation.ReLU"))
    if activation not in _ACTIVATIONS:
        names = ", ".join(name.rpartition(".")[2] for name in _ACTIVATIONS)
        raise InputError(f"{path} has activation_fn={activation}, but only {names} can be converted.")
    for name, weight in model.weights.items():
        if "features_extractor" in name and ".cnn." in name:
            raise InputError(f"{path} uses the image features extractor NatureCNN, which cannot be converted.")
        if not _WEIGHT_NAME.fullmatch(name):
            raise InputError(f"{path} has the weight {name}, which is no part of sb3-contrib's standard networks.")
        if not weight.isfinite().all():
            raise InputError(f"{path} has NaN or infinity in {name}.")
    *critic_hidden, num_quantiles = (len(weight) for weight, _ in _get_layers(model, "critic.qf0"))
    return {
        "actor_hidden": tuple(len(weight) for weight, _ in _get_layers(model, "actor.latent_pi")),
        "critic_hidden": tuple(critic_hidden),
        "num_critics": len({name.split(".")[1] for name in model.weights if name.startswith("critic.")}),
        "num_quantiles": num_quantiles,
        "activation": _ACTIVATIONS[activation],
    }


def read_alpha(model: SavedModel) -> float:
    log_alpha, fixed_alpha = (model.variables.get(name) for name in ("log_ent_coef", "ent_coef_tensor"))
    alpha = (fixed_alpha if log_alpha is None else log_alpha.exp()).item()  # type: ignore[union-attr]
    if not 0 <= alpha < math.inf:
        raise InputError(f"{model.path} has the entropy coefficient {alpha}.")
    return max(alpha, MIN_ALPHA)


@torch.no_grad()
def load_networks(model: SavedModel, loss: TQCLoss, feature_indices: Sequence[int]) -> None:
    """Copy the saved weights into `loss`. Its observation feature i is sb3's feature ``feature_indices[i]``."""
    mean_and_log_std = [
        torch.cat([model.weights[f"actor.{head}.{name}"] for head in ("mu", "log_std")]) for name in ("weight", "bias")
    ]
    actor_layers = _reorder_inputs([*_get_layers(model, "actor.latent_pi"), mean_and_log_std], feature_indices)
    for layer, (weight, bias) in zip(loss.actor_network.layers, actor_layers, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})
    state = loss.state_dict()
    for prefix, group in (("critic", "qvalue_network_params"), ("critic_target", "target_qvalue_network_params")):
        critics = [
            _reorder_inputs(_get_layers(model, f"{prefix}.qf{index}"), feature_indices)
            for index in range(loss.num_qvalue_nets)
        ]
        for index, (_, *layers) in enumerate(zip(loss.qvalue_network.module.layers, *critics, strict=True)):
            state[f"{group}.module.layers.{index}.weight"] = torch.stack([weight.T for weight, _ in layers])
            state[f"{group}.module.layers.{index}.bias"] = torch.stack([bias[None] for _, bias in layers])
    loss.load_state_dict(state)
    loss.log_alpha.fill_(math.log(read_alpha(model)))


def _get_layers(model: SavedModel, prefix: str) -> list[list[Tensor]]:
    """Return the weight and the bias of each layer of an `nn.Sequential` that alternates layers and activations."""
    count = sum(name.startswith(f"{prefix}.") and name.endswith(".weight") for name in model.weights)
    return [[model.weights[f"{prefix}.{2 * index}.{name}"] for name in ("weight", "bias")] for index in range(count)]


def _reorder_inputs(layers: list[list[Tensor]], feature_indices: Sequence[int]) -> list[list[Tensor]]:
    """Permute the first layer's observation inputs. A critic's action inputs follow them, and keep their order."""
    (weight, bias), *later_layers = layers
    return [[torch.cat([weight[:, list(feature_indices)], weight[:, len(feature_indices) :]], 1), bias], *later_layers]


def _parse_class_name(text: str) -> str:
    return text.removeprefix("<class '").removesuffix("'>")

"""The activation and normalization names that both the config and the networks accept. Imports no torch."""

from typing import Literal

Activation = Literal["relu", "elu", "gelu", "silu", "tanh", "mish", "leaky_relu"]
ActorNorm = Literal["none", "layer"]
CriticNorm = Literal["none", "layer", "batch", "floored_batch"]

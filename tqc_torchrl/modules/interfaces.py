"""The protocols through which `TQCLoss` calls its networks, and through which the networks read observations."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from tensordict import NestedKey, TensorDictBase
from torch import Tensor


class ActionSample(NamedTuple):
    """A reparameterized action in the env's units, and its log-probability on the [-1, 1] box."""

    action: Tensor | TensorDictBase
    log_prob: Tensor


class Backbone(Protocol):
    """An `nn.Module` that maps observations to a feature vector. `ObservationEncoder` is the default."""

    @property
    def in_keys(self) -> list[NestedKey]: ...

    @property
    def feature_size(self) -> int: ...

    def forward(self, *observations: Tensor) -> Tensor:
        """Map one ``[*batch, *shape]`` tensor per entry of `in_keys` to ``[*batch, feature_size]``."""


class Actor(Protocol):
    """A stochastic policy."""

    @property
    def noise_size(self) -> int | None:
        """The last dimension of the noise that `sample_action` accepts, or None if it always draws its own."""

    def sample_action(self, batch: TensorDictBase, noise: Tensor | None) -> ActionSample:
        """Sample with standard normal `noise`, which is drawn if None. May add intermediate entries to `batch`."""


class Critic(Protocol):
    """An ensemble of N critics with M quantiles each."""

    num_critics: int
    num_quantiles: int | None

    def compute_quantiles(
        self,
        params: Mapping[str, Tensor],
        batch: TensorDictBase,
        norm_batch: TensorDictBase | None = None,
        *,
        update_running_stats: bool = False,
        mean_only: bool = False,
    ) -> Tensor:
        """Return the ``[N, *batch, M]`` quantiles under the parameters and buffers in `params`.

        Batch normalization takes its statistics from `batch` and `norm_batch` together, if the latter is given.
        With `mean_only`, the caller averages over M, so the critic may return the ``[N, *batch, 1]`` means.
        """

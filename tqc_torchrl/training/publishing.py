"""Moves the results of updates to the host, validates them, and publishes the actor's weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tqc_torchrl.config.sections import LearnerConfig
from tqc_torchrl.errors import DivergenceError
from tqc_torchrl.interfaces import Learner, RolloutSource
from tqc_torchrl.learner.diagnostics import DIAGNOSTIC_NAMES
from tqc_torchrl.learner.stepper import METRIC_NAMES
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.private_api import foreach_copy_, foreach_lerp_, map_tensors
from tqc_torchrl.training.backup import find_infinite_tensors
from tqc_torchrl.training.metrics import MetricsRecorder
from tqc_torchrl.training.schedule import compute_learning_rate_scale

# The averaging window ends where the learning rates sum to this, so it lengthens as the weights move less.
_WINDOW_LEARNING_RATE_SUM = 0.4
_MAX_WINDOW_FRACTION_OF_RUN = 0.05
_UPDATES_PER_TRANSFER = 64


class _Transfer(NamedTuple):
    wait: Callable[[], list[Tensor]]
    update_counts: list[int]
    averaging_weight: float
    frames: int


class WeightPublisher:
    """Gives `source` and `evaluation_actor` only finite weights. With `average`, the latter gets their moving average.

    An asynchronous learner's weights reach `source` exactly one round late, so collection overlaps the updates
    and a run still reproduces. `synchronize` never changes which weights `source` acts with.
    """

    def __init__(
        self,
        learner: Learner,
        source: RolloutSource,
        metrics: MetricsRecorder,
        evaluation_actor: nn.Module,
        config: LearnerConfig,
        average: bool,
    ) -> None:
        self.evaluation_actor, self.alpha = evaluation_actor, float(learner.loss.alpha)
        self._learner, self._source, self._metrics = learner, source, metrics
        self._config, self._evaluation_tensors = config, get_named_tensors(evaluation_actor)
        self._averaged_names = list(dict(evaluation_actor.named_parameters())) if average else []
        self._copied_names = [
            name for name, t in self._evaluation_tensors.items() if not (average and isinstance(t, nn.Parameter))
        ]
        self._validated = {name: tensor.detach().clone() for name, tensor in self._evaluation_tensors.items()}
        self._published, self._infinite_names = self._validated, find_infinite_tensors(self._validated)
        self._round: list[tuple[int, list[Tensor]]] = []
        self._diagnostics: list[Tensor] = []
        self._transfer: _Transfer | None = None

    def record_updates(self, update_count: int, mean_metrics: TensorDictBase) -> None:
        self._round.append((update_count, [mean_metrics[name] for name in METRIC_NAMES]))
        if (diagnostics := self._learner.diagnostics) is not None:
            self._diagnostics.append(diagnostics)

    def publish(self, frames: int, warming_up: bool) -> None:
        """End a round of updates. Raises `DivergenceError` if a transferred result is not finite."""
        overlaps = self._learner.is_asynchronous and bool(self._round)
        self.synchronize()
        if self._round or not self._learner.updates:  # The normalizer changes before the first update too.
            self._start_transfer(frames)
        if not overlaps:
            self.synchronize()
        self._published = self._validated
        self.send_weights(warming_up)

    def flush(self, frames: int) -> None:
        """Bring the metrics and `evaluation_actor` up to date with every published round."""
        self.synchronize()

    def send_weights(self, warming_up: bool) -> None:
        self._source.set_weights(self._published, warming_up)

    @torch.no_grad()
    def synchronize(self) -> None:
        """Wait for the last transfer, validate it, and apply it to the metrics and `evaluation_actor`."""
        if (transfer := self._transfer) is None:
            return
        self._transfer, names = None, list(self._learner.get_actor_weights())
        log_alpha, *tensors = transfer.wait()
        weights = dict(zip(names, tensors, strict=False))
        arrays, count = [t.numpy() for t in tensors[len(names) :]], len(transfer.update_counts) * len(METRIC_NAMES)
        metric_values = np.array(arrays[:count], float).reshape(-1, len(METRIC_NAMES))
        checked_weights = [weight for name, weight in weights.items() if name not in self._infinite_names]
        _validate_finite(metric_values, checked_weights, transfer.frames)
        self._metrics.record_updates(transfer.update_counts, metric_values)
        for diagnostics in arrays[count:]:
            self._metrics.record_samples(dict(zip(DIAGNOSTIC_NAMES, diagnostics.tolist(), strict=True)))
        self._validated, self.alpha = weights, float(np.exp(log_alpha.numpy()))
        if self._averaged_names:
            foreach_lerp_(*self._pair_tensors(self._averaged_names), transfer.averaging_weight)
        if self._copied_names:  # Buffers are running statistics already.
            foreach_copy_(*self._pair_tensors(self._copied_names))

    def discard_pending(self) -> None:
        """Drop the results of updates that have been rolled back."""
        self._round, self._diagnostics, self._transfer = [], [], None

    def state_dict(self) -> dict[str, Any]:
        """Call `flush` first."""
        state = {"published": self._published, "validated": self._validated, "alpha": self.alpha, "round": self._round}
        state["diagnostics"] = self._diagnostics
        return state | {"evaluation": {name: tensor.detach() for name, tensor in self._evaluation_tensors.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Going through the module applies its migrations of renamed keys.
        def load_weights(name: str) -> dict[str, Tensor]:
            self.evaluation_actor.load_state_dict(state_dict[name], strict=False)
            return {key: tensor.detach().clone() for key, tensor in self._evaluation_tensors.items()}

        self._published, self._validated, _ = map(load_weights, ("published", "validated", "evaluation"))
        self.alpha, pending = state_dict["alpha"], (state_dict["round"], state_dict.get("diagnostics", []))
        # They are transferred in one tensor together with the weights.
        self._round, self._diagnostics = map_tensors(lambda tensor: tensor.to(self._learner.loss.device), pending)

    def _start_transfer(self, frames: int) -> None:
        learner, update_counts = self._learner, [count for count, _ in self._round]
        learning_rate = self._config.actor_learning_rate * compute_learning_rate_scale(self._config, frames)
        window_length = min(_WINDOW_LEARNING_RATE_SUM / learning_rate, _MAX_WINDOW_FRACTION_OF_RUN * learner.updates)
        averaging_weight = -math.expm1(-sum(update_counts) / window_length) if window_length else 1.0
        metric_tensors = [tensor for _, tensors in self._round for tensor in tensors] + self._diagnostics
        wait = learner.copy_to_host([learner.loss.log_alpha, *learner.get_actor_weights().values(), *metric_tensors])
        self._transfer, self._round = _Transfer(wait, update_counts, averaging_weight, frames), []
        self._diagnostics = []

    def _pair_tensors(self, names: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
        return [self._evaluation_tensors[name] for name in names], [self._validated[name] for name in names]


class DeviceWeightPublisher(WeightPublisher):
    """Gives a device-resident `source` the live weights, which it gates itself. The host sees only some rounds."""

    def publish(self, frames: int, warming_up: bool) -> None:
        self.send_weights(warming_up)
        if sum(count for count, _ in self._round) >= _UPDATES_PER_TRANSFER:
            self.synchronize()
            self._start_transfer(frames)

    def flush(self, frames: int) -> None:
        self.synchronize()
        self._start_transfer(frames)
        self.synchronize()

    def send_weights(self, warming_up: bool) -> None:
        self._source.set_weights(self._learner.get_actor_weights(), warming_up)


def _validate_finite(metric_values: np.ndarray, weights: Sequence[Tensor], frames: int) -> None:
    invalid_names = [name for name, ok in zip(METRIC_NAMES, np.isfinite(metric_values).all(0), strict=True) if not ok]
    if invalid_names or not all(np.isfinite(weight.numpy()).all() for weight in weights):
        raise DivergenceError(
            f"{invalid_names[0] if invalid_names else 'The actor'} became NaN or infinite in the updates at frame "
            f"{frames}. Lower the learning rate, or scale very large rewards or observations."
        )

"""In-memory copies of the learner's state, so that a diverged or interrupted update still leaves a checkpoint."""

import copy
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tqc_torchrl.interfaces import Learner

_MAX_TIME_FRACTION = 0.005


class LearnerBackup:
    """Keeps two copies, since an asynchronous learner's newest state has not been validated yet."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._next_time = learner, 0.0
        self._states: deque[tuple[dict[str, Any], dict[str, Any]]] = deque(maxlen=2)
        self._infinite_names = find_infinite_tensors(learner.loss.state_dict())

    def is_valid_state(self, loss_state: Mapping[str, Any], learner_state: Mapping[str, Any]) -> bool:
        checked_values = [value for name, value in loss_state.items() if name not in self._infinite_names]
        return is_finite([checked_values, learner_state])

    def save_if_due(self) -> None:
        if (start := time.monotonic()) >= self._next_time:
            learner_state = self._learner.state_dict()
            self._states.append(copy.deepcopy((self._learner.loss.state_dict(), learner_state)))
            self._next_time = start + (time.monotonic() - start) / _MAX_TIME_FRACTION

    def restore(self) -> bool:
        """Load the newest finite copy. Returns whether there is one."""
        for loss_state, learner_state in reversed(self._states):
            if self.is_valid_state(loss_state, learner_state):
                self._learner.loss.load_state_dict(loss_state)
                self._learner.load_state_dict(learner_state)
                return True
        return False


def find_infinite_tensors(state: Mapping[str, Any]) -> Collection[str]:
    """Return the names of the tensors that hold infinity. In a new module they are constants, such as masks."""
    return {name for name, value in state.items() if isinstance(value, torch.Tensor) and value.isinf().any()}


def is_finite(state: Any) -> bool:
    """Return whether every tensor in the nested containers of `state` is finite."""
    if isinstance(state, Mapping | list | tuple):
        return all(map(is_finite, state.values() if isinstance(state, Mapping) else state))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())

"""The protocols that the training loop is written against. `modules.interfaces` has those of the networks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer


class Stateful(Protocol):
    """A component with checkpointed state, which must be loadable with ``weights_only=True``."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class RolloutSource(Stateful, Protocol):
    """Yields validated ``[env, time]`` rollouts, with the keys in `tqc_torchrl.rollouts`."""

    @property
    def collector(self) -> BaseCollector: ...

    @property
    def envs(self) -> Any:
        """The `EnvGroup` that it steps in this process, or None. A single instance is evaluated on it."""

    @property
    def env_count(self) -> int: ...

    @property
    def is_device_resident(self) -> bool:
        """Whether it acts on the learner's device. Every step is then a frame, and `set_weights` gets live tensors."""

    @property
    def discarded_count(self) -> int:
        """The number of non-finite transitions discarded since this object was created."""

    def __iter__(self) -> Iterator[TensorDictBase]: ...

    def set_weights(self, weights: Mapping[str, Tensor], warming_up: bool) -> None:
        """Act with these host tensors from the next rollout on, or uniformly at random if `warming_up`."""


class Replay(Stateful, Protocol):
    """Stores rollouts and samples flat batches of transitions."""

    @property
    def buffer(self) -> ReplayBuffer: ...

    @property
    def is_prioritized(self) -> bool: ...

    @property
    def is_capturable(self) -> bool:
        """Whether sampling can run inside a compiled update or a CUDA graph, through `gather_batch`."""

    def __len__(self) -> int: ...

    def add_rollout(self, rollout: TensorDictBase) -> None: ...

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> TensorDictBase:
        """Return transitions with their ``index`` and, if prioritized, their ``priority_weight``."""

    def update_priorities(self, index: Tensor, td_error: Tensor) -> None: ...

    def flush(self) -> None:
        """Store any transitions that are still waiting for later steps of their episode."""


class Learner(Stateful, Protocol):
    """Updates the networks. No method waits for the device."""

    @property
    def loss(self) -> Any: ...

    @property
    def updates(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_asynchronous(self) -> bool:
        """Whether updates continue after `update_from_replay` returns, so that collection can overlap them."""

    @property
    def diagnostics(self) -> Tensor | None:
        """The values of `DIAGNOSTIC_NAMES`, if the last call that made updates sampled them."""

    def update_normalizers(self, rollout: TensorDictBase) -> None: ...

    def update_from_replay(self, updates: int) -> TensorDictBase: ...

    def update_with_hooks(self, trainer: Any) -> TensorDictBase:
        """Make one update between the process_optim_batch and post_loss hooks of `trainer`."""

    def apply_trainer_settings(self, trainer: Any) -> None:
        """Adopt `Trainer` attributes that concern the update, such as `clip_norm`."""

    def set_learning_rate_scale(self, scale: float) -> None: ...

    def get_learning_rate(self) -> float: ...

    def get_actor_weights(self) -> Mapping[str, Tensor]: ...

    def copy_to_host(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queue a copy of `tensors` behind the updates so far. The result waits for the copies and returns them."""

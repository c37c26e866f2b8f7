"""The `RolloutSource` interface over any TorchRL collector."""

import atexit
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector, Collector

from tqc_torchrl.collectors.adapters import CollectorAdapter
from tqc_torchrl.collectors.direct import ArrayCollector, DirectCollector
from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.private_api import foreach_copy_
from tqc_torchrl.specs import Field

_logger = logging.getLogger(__name__)


class CollectorSource:
    """Yields the rollouts of `collector`, which acts with `policy`. `envs` is its env group, if it is in-process."""

    is_device_resident = False

    def __init__(
        self,
        collector: BaseCollector,
        policy: ExplorationPolicy,
        fields: Sequence[Field],
        envs: EnvGroup | None = None,
        info_keys: Sequence[str] = (),
    ) -> None:
        self.collector, self.envs, self._policy = collector, envs, policy
        if isinstance(collector, Collector):
            # It would close the env, which may be the user's, on shutdown, on errors and when garbage-collected.
            collector.shutdown = partial(collector.shutdown, close_env=False)
        self._adapter = (
            None
            if isinstance(collector, ArrayCollector)
            else CollectorAdapter(collector, fields, policy.box, info_keys)
        )
        self.env_count: int = (self._adapter or collector).env_count
        self._actor_tensors = get_named_tensors(policy.actor)
        if self._adapter:  # At exit, multiprocessing would wait forever for the workers of an open collector.
            atexit.register(self.close)

    @property
    def discarded_count(self) -> int:
        return self._adapter.discard_monitor.count if self._adapter else self.collector.discarded_count

    def __iter__(self) -> Iterator[TensorDictBase]:
        rollouts = map(self._adapter.convert_batch, self.collector) if self._adapter else self.collector
        return (rollout for rollout in rollouts if rollout is not None)

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor], warming_up: bool) -> None:
        foreach_copy_(list(self._actor_tensors.values()), [weights[name] for name in self._actor_tensors])
        self._policy.warming_up.fill_(warming_up)
        self.collector.update_policy_weights_()

    def state_dict(self) -> dict[str, Any]:
        # A stock collector's state holds the last observation, but not the simulator behind it.
        collector_state = {"episodes": None, "episode_ids": None} if self._adapter else self.collector.state_dict()
        return collector_state | self._policy.noise.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._policy.noise.load_state_dict(state_dict)
        if not self._adapter:
            self.collector.load_state_dict(state_dict)
        if not (isinstance(self.collector, DirectCollector) and self.collector.continues_episodes):
            _logger.warning("The envs cannot be restored in mid-episode, so the run continues with fresh episodes.")

    def close(self) -> None:
        atexit.unregister(self.close)
        self.collector.shutdown()
        if self.envs is not None:
            self.envs.close()

"""Converts the batches of a stock or user-written TorchRL collector to validated ``[env, time]`` rollouts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torchrl.collectors import BaseCollector, Collector, MultiCollector
from torchrl.data import MultiStep

from tqc_torchrl.envs.discards import DiscardMonitor
from tqc_torchrl.envs.info_values import read_info_tensor
from tqc_torchrl.envs.torchrl_envs import validate_wrapped_vector_env
from tqc_torchrl.envs.validation import EnvContractError, FieldValidator
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.rollouts import (
    DONE,
    ENV_INDEX,
    INFO_VALUES,
    IS_INIT,
    MASK,
    REWARD,
    TERMINATED,
    TRAJECTORY_ID,
    TRUNCATED,
)
from tqc_torchrl.specs import Field

Columns = dict[NestedKey, Tensor]

_YIELDS_NONE = (
    "The collector yields None instead of batches, as it does when built with replay_buffer=. "
    "Pass the buffer to make_trainer(replay_buffer=...) instead."
)


class CollectorAdapter:
    """Copies and validates batches on their own device, masks non-finite transitions and computes `IS_INIT`."""

    def __init__(
        self, collector: BaseCollector, fields: Sequence[Field], box: ActionBox, info_keys: Sequence[str] = ()
    ) -> None:
        validate_wrapped_vector_env(getattr(collector, "env", None))
        if isinstance(getattr(collector, "postproc", None), MultiStep):
            raise InputError("MultiStep cuts its windows at the end of each batch. Set n_step instead.")
        if getattr(collector, "replay_buffer", None) is not None:
            raise InputError(_YIELDS_NONE)
        self._collector, self._fields, self._action_shape = collector, fields, box.shape
        self._validators = [FieldValidator(field) for field in fields]
        self.env_count, self._info_keys = _count_envs(collector), info_keys
        self.discard_monitor = DiscardMonitor(self.env_count)
        self._open_trajectories: dict[int, int] = {}  # Trajectory id to env index, least recently extended first.
        self._last_step: Columns = {}  # Per env index.

    def convert_batch(self, batch: TensorDictBase | None) -> TensorDictBase | None:
        """Return None if `batch` holds no valid transition."""
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise InputError(_YIELDS_NONE if batch is None else "The collector must yield TensorDicts of steps.")
        columns = self._read_columns(batch.reshape(-1, batch.shape[-1]))
        if len(columns[MASK]) == self.env_count and batch.get(MASK, None) is None:
            env_indices = torch.arange(self.env_count, device=columns[MASK].device)
        else:
            columns, env_indices = self._regroup_by_env(columns)
        is_present = columns[MASK]
        faults = self._find_faults(columns)
        is_faulty = is_present & torch.stack(list(faults.values())).any(0)
        columns[MASK] = is_valid = is_present & ~is_faulty
        is_init, repeats_fault = self._compare_with_previous_steps(columns, is_present, is_faulty, env_indices)
        columns[IS_INIT], columns[TRUNCATED] = (is_init & is_valid)[..., None], columns[DONE] & ~columns[TERMINATED]
        columns[ENV_INDEX] = env_indices[:, None].expand_as(is_valid).clone()

        counts = torch.stack([is_valid, is_faulty, repeats_fault]).sum((1, 2)).numpy(force=True).tolist()
        valid_count, fault_count, repeat_count = counts
        if fault_count:
            cause = next(name for name, fault in faults.items() if (fault & is_faulty).any())
            self.discard_monitor.record(fault_count, repeat_count, cause)
            self._reset_envs(is_faulty[:, -1] & ~columns[DONE][:, -1, 0])
        self.discard_monitor.check_rate(valid_count)
        if valid_count == is_valid.numel():
            del columns[MASK]
        return TensorDict(columns, batch_size=is_valid.shape) if valid_count else None

    def _read_columns(self, batch: TensorDictBase) -> Columns:
        """Return copies, because collectors reuse their tensors."""
        columns: Columns = {"action": _read_column(batch, "action", self._action_shape, torch.float32)}
        for key, dtype in ((REWARD, torch.float32), (TERMINATED, torch.bool), (DONE, torch.bool)):
            columns[key] = _read_column(batch, key, (1,), dtype)
        columns[DONE] |= columns[TERMINATED]
        device = columns[DONE].device
        row_indices = torch.arange(len(batch), device=device)[:, None].expand(batch.shape)
        columns[TRAJECTORY_ID] = batch.get(TRAJECTORY_ID, row_indices).clone()
        columns[MASK] = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool, device=device))
        if self._info_keys:
            columns[INFO_VALUES] = read_info_tensor(batch["next"], self._info_keys, batch.shape, device)
        for field, validator in zip(self._fields, self._validators, strict=True):
            # make_env stores a field under its key, and other envs under its path.
            has_key = not field.path or batch.get(("next", field.key), None) is not None
            key = field.key if has_key else unravel_key(tuple(map(str, field.path)))
            columns[field.key] = _read_observation(batch, key, validator, columns[MASK])
            columns["next", field.key] = _read_observation(batch, unravel_key(("next", key)), validator, columns[MASK])
            if validator.precision_monitor.is_active and batch[key].dtype != torch.float32:
                for row in batch[key][0][columns[MASK][0]].double().numpy(force=True):
                    validator.precision_monitor.record(row)
        return columns

    def _regroup_by_env(self, columns: Columns) -> tuple[Columns, Tensor]:
        """Give each trajectory one env index, for batches whose rows are padded, or do not stand for fixed envs."""
        device = columns[MASK].device
        is_present, trajectory_ids, done = (columns[key].numpy(force=True) for key in (MASK, TRAJECTORY_ID, DONE))
        step_indices = np.flatnonzero(is_present)
        trajectory_ids, done = trajectory_ids.ravel()[step_indices], done.ravel()[step_indices]
        row_indices = step_indices // is_present.shape[1]
        boundaries = np.flatnonzero((np.diff(trajectory_ids) != 0) | (np.diff(row_indices) != 0) | done[:-1]) + 1
        steps_by_env: dict[int, list[int]] = {}
        open_trajectories, env_index = self._open_trajectories, 0
        for segment in np.split(np.arange(len(step_indices)), boundaries):
            trajectory_id = int(trajectory_ids[segment[0]])
            if trajectory_id in open_trajectories:
                env_index = open_trajectories.pop(trajectory_id)
            elif free_indices := set(range(self.env_count)).difference(open_trajectories.values()):
                env_index = min(free_indices, key=lambda index: (len(steps_by_env.get(index, ())), index))
            else:  # The collector has abandoned a trajectory.
                env_index = open_trajectories.pop(next(iter(open_trajectories)))
            steps_by_env.setdefault(env_index, []).extend(step_indices[segment].tolist())
            if not done[segment[-1]]:
                open_trajectories[trajectory_id] = env_index
        rows = [torch.tensor(steps) for steps in steps_by_env.values()]
        index = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        regrouped = {key: column.flatten(0, 1)[index] for key, column in columns.items()}
        return regrouped | {MASK: index >= 0}, torch.tensor(list(steps_by_env), device=device)

    def _find_faults(self, columns: Columns) -> dict[str, Tensor]:
        """Return where each value is non-finite. The next observation of a terminated step is exempt."""
        faults, is_used = {}, ~columns[TERMINATED][..., 0]
        for field, validator in zip(self._fields, self._validators, strict=True):
            if field.dtype == "float32":
                next_fault = _find_non_finite(columns["next", field.key]) & is_used
                faults[validator.label] = _find_non_finite(columns[field.key]) | next_fault
        return faults | {"action": _find_non_finite(columns["action"]), "reward": _find_non_finite(columns[REWARD])}

    def _compare_with_previous_steps(
        self, columns: Columns, is_present: Tensor, is_faulty: Tensor, env_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return which steps do not continue their env's previous step, and which only continue its fault."""
        last_steps = torch.arange(len(env_indices), device=env_indices.device), is_present.sum(1) - 1

        def get_previous(key: NestedKey, column: Tensor) -> Tensor:
            if key not in self._last_step:
                self._last_step[key] = column.new_zeros(self.env_count, *column.shape[2:])
            previous = torch.cat([self._last_step[key][env_indices, None], column[:, :-1]], 1)
            self._last_step[key][env_indices] = column[last_steps]
            return previous

        same_episode = get_previous("is_open", ~columns[DONE][..., 0])
        same_episode &= get_previous(TRAJECTORY_ID, columns[TRAJECTORY_ID]) == columns[TRAJECTORY_ID]
        follows_fault = get_previous("is_faulty", is_faulty)
        is_init, has_non_finite_input = ~same_episode | follows_fault, torch.zeros_like(is_faulty)
        for field in self._fields:  # Trajectory ids may be absent, or repeat across workers.
            observation = columns[field.key]
            is_init |= _reduce_any(get_previous(("next", field.key), columns["next", field.key]) != observation)
            if observation.is_floating_point():
                has_non_finite_input |= _find_non_finite(observation)
        return is_init, is_faulty & follows_fault & same_episode & has_non_finite_input

    def _reset_envs(self, mask: Tensor) -> None:
        """Reset the envs whose latest step was discarded. Only an in-process `Collector` allows that."""
        collector = self._collector
        if (
            isinstance(collector, Collector)
            and not collector.split_trajs
            and len(mask) == self.env_count
            and mask.any()
        ):
            batch_shape = collector.env.batch_size
            collector.reset(mask.view(batch_shape) if batch_shape else None)


def _count_envs(collector: Any) -> int:
    """Return the number of envs that `collector` steps, as far as it tells. A wrong count only truncates episodes."""
    if isinstance(batch_size := getattr(getattr(collector, "env", None), "batch_size", None), torch.Size):
        return batch_size.numel()
    if isinstance(collector, MultiCollector):
        return collector.num_workers * collector.getattr_env("batch_size").numel()
    return getattr(collector, "num_collectors", 1)


def _read_column(batch: TensorDictBase, key: NestedKey, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not isinstance(column := batch.get(key, None), Tensor):
        raise InputError(f"The collector's batches have no {key!r}.")
    actual_shape = tuple(column.shape[2:])
    if [size for size in actual_shape if size != 1] != [size for size in shape if size != 1]:
        raise EnvContractError(f"The collector's {key!r} must have shape {shape}; got shape {actual_shape}.")
    return column.detach().reshape(*batch.shape, *shape).to(dtype, copy=True)


def _read_observation(batch: TensorDictBase, key: NestedKey, validator: FieldValidator, mask: Tensor) -> Tensor:
    field = validator.field
    column = _read_column(batch, key, field.shape, getattr(torch, field.dtype))
    if field.counts or (field.dtype == "uint8" and batch[key].dtype != torch.uint8):  # The cast may change values.
        values = batch[key][mask]
        validator.validate(values, (len(values),))
    return column


def _find_non_finite(column: Tensor) -> Tensor:
    return _reduce_any(~column.isfinite())


def _reduce_any(flags: Tensor) -> Tensor:
    """Reduce ``[env, time, ...]`` to ``[env, time]``."""
    return flags.reshape(*flags.shape[:2], math.prod(flags.shape[2:])).any(2)

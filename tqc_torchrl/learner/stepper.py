"""`TQCStepper`: runs the update of `update.py` on batches or on a replay buffer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives.utils import TargetNetUpdater
from torchrl.trainers import Trainer
from torchrl.trainers.trainers import OptimizationStepper

from tqc_torchrl import defaults
from tqc_torchrl.buffer_sampler import BufferSampler
from tqc_torchrl.errors import InputError
from tqc_torchrl.learner.diagnostics import select_diagnostic_update
from tqc_torchrl.learner.executor import RANDOM_INTEGER_LIMIT, UpdateExecutor
from tqc_torchrl.learner.optimizer import (
    Adam,
    Gradients,
    assign_gradients,
    get_parameters,
    get_state_format,
    load_optimizer_state,
)
from tqc_torchrl.learner.transfer import copy_to_host
from tqc_torchrl.learner.update import METRIC_NAMES, Columns, UpdatePlan, overrides_forward
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.objectives.polyak import PolyakUpdate
from tqc_torchrl.private_api import has_hooks, run_batch_hooks
from tqc_torchrl.rollouts import SEQUENCE_KEYS

_UPDATES_PER_GRAPH = 16
# Sampling outside the graph has a fixed cost per call, so several batches are sampled at once, up to this size.
_MAX_BLOCK_BYTES = 8 << 20


class TQCStepper(OptimizationStepper):
    """Sampling, gradients, optimizer step and target update, with or without a `Trainer`.

    With the default `optimizer` (Adam) and `target_updater` (`PolyakUpdate`), all of these compile as one
    function. On CUDA several updates form one graph, and matrix multiplications use TF32. The actor and alpha
    are trained on every `policy_delay`-th update after the first `critic_only_updates`. `seed` fixes the
    policy noise and the replay indices; by default it is drawn from torch's global generator.

    In a `Trainer`, a step is one update on the trainer's batch or, given a `replay_buffer`,
    `updates_per_step` updates on batches from it.

    >>> from torchrl.data import LazyTensorStorage, ReplayBuffer
    >>> from tqc_torchrl import QuantileCritic, make_actor, make_env
    >>> env = make_env("Pendulum-v1")
    >>> specs = env.observation_spec, env.action_spec
    >>> loss = TQCLoss(make_actor(*specs), QuantileCritic(*specs, num_critics=2, hidden_sizes=[32]))
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    >>> _ = buffer.extend(env.rollout(100))
    >>> stepper = TQCStepper(loss, replay_buffer=buffer, compile=False)
    >>> sorted(stepper.update_from_replay(10).keys())
    ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    # Tells `Trainer` not to run the post_loss hooks: `step` runs them, once for each update.
    updates_replay_priority = True

    def __init__(
        self,
        loss: TQCLoss,
        optimizer: Any = None,
        target_updater: TargetNetUpdater | None = None,
        *,
        replay_buffer: Any = None,
        batch_size: int = defaults.BATCH_SIZE,
        updates_per_step: int = 1,
        policy_delay: int = 1,
        critic_only_updates: int = 0,
        max_grad_norm: float | None = None,
        mixed_precision: bool = False,
        seed: int | None = None,
        compile: bool = True,
        cuda_graph: bool = True,
        concurrent_streams: bool = False,
        tf32: bool = True,
    ) -> None:
        if policy_delay < 1 or batch_size < 1:
            raise InputError(f"policy_delay and batch_size must be at least 1, got {policy_delay} and {batch_size}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be above 0, got {max_grad_norm}.")
        if loss.reduction == "none":
            raise InputError("The stepper needs a scalar loss: build TQCLoss with reduction 'mean' or 'sum'.")
        if optimizer is None or callable(optimizer):
            optimizer = (optimizer or Adam)(list(loss.parameters()))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"optimizer must be, or return, a torch.optim.Optimizer; got {type(optimizer).__name__}.")
        if target_updater is None and loss.delay_qvalue:
            target_updater = PolyakUpdate(loss)
        self.loss, self.optimizer, self.target_updater = loss, optimizer, target_updater
        self.replay_buffer, self.batch_size, self.updates_per_step = replay_buffer, batch_size, updates_per_step
        self.policy_delay, self.critic_only_updates, self.updates = policy_delay, critic_only_updates, 0
        self.max_grad_norm, self.mixed_precision, self.tf32 = max_grad_norm, mixed_precision, tf32
        self.device, self.is_asynchronous = loss.device, loss.device.type == "cuda"
        self.concurrent_streams = concurrent_streams
        self.generator = torch.Generator(self.device).manual_seed(_draw_seed() if seed is None else seed)
        self.reduce_gradients: Callable[[Gradients], Gradients] | None = None  # For data-parallel training.
        self.diagnostics: Tensor | None = None
        self._max_grad_value: float | None = None
        self._learning_rate_scale = 1.0
        self._initial_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._rate_tensors: dict[int, Tensor] = {}
        self._metric_sums = torch.zeros(len(METRIC_NAMES), device=self.device)
        self._actor_metrics = torch.zeros(len(METRIC_NAMES) - 1, device=self.device)
        self._actor_weights: dict[str, Tensor] | None = None
        self._executor = UpdateExecutor(self.generator, compile, cuda_graph)

    @property
    def is_compiled(self) -> bool:
        return self._executor.compiled_update.is_compiled

    @property
    def replay_buffer(self) -> Any:
        """The TorchRL buffer of `replay`. A `Replay` or a TorchRL buffer can be assigned."""
        return None if self.replay is None else self.replay.buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Any) -> None:
        self.replay = buffer if buffer is None or hasattr(buffer, "sample_batch") else BufferSampler(buffer)
        self._has_sampled = False

    def update(self, batch: TensorDictBase) -> TensorDictBase:
        """Run one update on `batch`, write its ``td_error`` and return the metrics."""
        first_update = self._reset_metrics()
        batch.set(self.loss.tensor_keys.priority, self._update_from_rows(batch, (1, *batch.shape))[0])
        return self._average_metrics(first_update)

    def update_from_replay(self, updates: int) -> TensorDictBase:
        """Run `updates` updates on batches from the replay buffer, priorities included. Returns the mean metrics."""
        replay = self.replay
        if replay is None or updates < 1:
            raise InputError("update_from_replay needs at least 1 update, and a stepper with a replay_buffer.")
        first_update = self._reset_metrics()
        if replay.is_capturable:
            if not self._has_sampled:
                self.loss.initialize(self._sample_rows(1, torch.Generator(self.device)))
                self._has_sampled = True
            self._run_updates(updates, (self.batch_size,), {})
        while (remaining_count := first_update + updates - self.updates) > 0:
            row_bytes = getattr(replay, "transition_bytes", None) if len(replay) else None
            count = max(1, min(remaining_count, _MAX_BLOCK_BYTES // (row_bytes * self.batch_size))) if row_bytes else 1
            rows = self._sample_rows(count, self.generator)
            td_errors = self._update_from_rows(rows, (count, len(rows) // count))
            if replay.is_prioritized:
                replay.update_priorities(rows["index"], torch.cat(td_errors))
        return self._average_metrics(first_update)

    def sample_batch(self) -> TensorDictBase:
        """Sample one batch from the replay buffer, for `update`."""
        return self._sample_rows(1, self.generator)

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        self.apply_trainer_settings(trainer)
        if self.replay is None:
            metrics = self.update(sub_batch)
            run_batch_hooks(trainer, "post_loss", sub_batch)
            return metrics
        if not self.updates_per_step:
            return TensorDict()
        if has_hooks(trainer, "process_optim_batch") or has_hooks(trainer, "post_loss"):
            return torch.stack([self.update_with_hooks(trainer) for _ in range(self.updates_per_step)]).mean(0)
        return self.update_from_replay(self.updates_per_step)

    def apply_trainer_settings(self, trainer: Trainer) -> None:
        """Adopt the gradient clipping of `trainer`, and reject its settings that the update would ignore."""
        for stage, alternative in (("process_loss", "subclass TQCLoss"), ("optimizer", "pass optimizer=")):
            if has_hooks(trainer, stage):
                raise InputError(f"TQCStepper runs no {stage!r} hooks, because its update is fused: {alternative}.")
        if trainer.optimizer not in (None, self.optimizer):
            raise InputError("Trainer(optimizer=...) differs from the stepper's optimizer: pass it to TQCStepper.")
        if trainer.clip_norm is not None:
            limits = (trainer.clip_norm, None) if trainer.clip_grad_norm else (None, trainer.clip_norm)
            self.max_grad_norm, self._max_grad_value = limits

    def update_with_hooks(self, trainer: Trainer) -> TensorDictBase:
        """Run one update from the replay buffer, between the process_optim_batch and post_loss hooks of `trainer`."""
        batch = run_batch_hooks(trainer, "process_optim_batch", self.sample_batch())
        metrics = self.update(batch)
        if self.replay.is_prioritized:
            self.replay.update_priorities(batch["index"], batch[self.loss.tensor_keys.priority])
        run_batch_hooks(trainer, "post_loss", batch)
        return metrics

    def update_normalizers(self, rollout: TensorDictBase) -> None:
        self.loss.observe(rollout)

    def get_actor_weights(self) -> dict[str, Tensor]:
        """Return the actor's live parameters and buffers."""
        if self._actor_weights is None:
            self._actor_weights = get_named_tensors(self.loss.actor_network)
        return self._actor_weights

    def set_learning_rate_scale(self, scale: float) -> None:
        """Set the learning rate of each parameter group to `scale` times its initial value."""
        if scale != self._learning_rate_scale:  # A constant schedule must not undo a user's scheduler.
            self._learning_rate_scale = scale
            for group, initial_rate in zip(self.optimizer.param_groups, self._initial_rates, strict=False):
                group["lr"] = initial_rate * scale

    def get_learning_rate(self) -> float:
        """Return the current learning rate of the critics, or NaN if the optimizer does not train them."""
        critic_ids = set(map(id, self.loss.qvalue_network_params.parameters()))
        groups = (group for group in self.optimizer.param_groups if critic_ids.intersection(map(id, group["params"])))
        return next((float(group["lr"]) for group in groups), math.nan)

    def copy_to_host(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return copy_to_host(tensors, self.device)

    def trains_actor(self, update_index: int) -> bool:
        return update_index >= self.critic_only_updates and update_index % self.policy_delay == 0

    def create_plan(self) -> UpdatePlan:
        """Collect the first argument of `run_update`. Other optimizers and updaters run after that function."""
        optimizer: Any = self.optimizer
        updater = self.target_updater
        is_fused = type(optimizer) is Adam and not optimizer.has_step_hooks
        adam = optimizer.get_state() if is_fused else None
        return UpdatePlan(
            loss=self.loss,
            parameters=get_parameters(optimizer) if adam is None else adam.parameters,
            metric_sums=self._metric_sums,
            replay=self.replay if self.replay is not None and self.replay.is_capturable else None,
            has_custom_forward=overrides_forward(type(self.loss)),  # type: ignore[arg-type]
            mixed_precision=self.mixed_precision,
            reduce_gradients=self.reduce_gradients,
            max_grad_norm=self.max_grad_norm,
            max_grad_value=self._max_grad_value,
            adam=adam,
            projection_mask=optimizer.get_projection_mask() if is_fused else (),
            polyak=updater if is_fused and type(updater) is PolyakUpdate else None,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer, the updater and the generator. The loss has its own `state_dict`."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "optimizer_format": get_state_format(self.optimizer),
            "target_updater": {} if self.target_updater is None else self.target_updater.state_dict(),
            "updates": self.updates,
            "actor_metrics": self._actor_metrics,
            "generator": {"seed": self.generator.initial_seed(), self.device.type: self.generator.get_state()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_format = state_dict.get(
            "optimizer_format", get_state_format(self.optimizer)
        )  # Absent in formats 1 and 2.
        load_optimizer_state(self.optimizer, state_dict["optimizer"], state_format)
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state_dict["target_updater"])
        self.updates, self._actor_metrics = state_dict["updates"], state_dict["actor_metrics"].to(self.device)
        saved = state_dict.get("generator", {"seed": self.generator.initial_seed()})
        if self.device.type in saved:
            self.generator.set_state(saved[self.device.type].cpu())
        else:  # Saved without a generator, or on another device type: continue with numbers not used before.
            self.generator.manual_seed((saved["seed"] + self.updates * 0x9E3779B1) % RANDOM_INTEGER_LIMIT)

    def close(self) -> None:
        """Release the CUDA graphs. A later update captures them again."""
        self._executor.release_graphs()

    def _sample_rows(self, batch_count: int, generator: torch.Generator) -> TensorDictBase:
        if self.replay is None or not len(self.replay):
            raise InputError("Cannot sample a batch: the replay_buffer is missing or empty.")
        batch_size = getattr(self.replay, "fixed_batch_size", None) or self.batch_size
        rows = self.replay.sample_batch(batch_count * batch_size, generator)
        if (weights := rows.get("priority_weight", None)) is not None:
            rows.set(self.loss.tensor_keys.priority_weight, weights)
        return rows

    def _update_from_rows(self, rows: TensorDictBase, shape: tuple[int, ...]) -> list[Tensor]:
        """Split `rows` to `shape`, which is ``[updates, *batch]``. Returns the TD error of each update."""
        # Keys that the loss does not read would cause transfers and recompilations.
        rows = rows.select(*self.loss.in_keys, *self.loss.optional_keys, *SEQUENCE_KEYS, strict=False).to(self.device)
        self.loss.initialize(rows)
        columns = {
            key: value.detach().contiguous().view(*shape, *value.shape[rows.ndim :])
            for key, value in rows.items(include_nested=True, leaves_only=True)
        }
        return self._run_updates(shape[0], shape[1:], columns)

    def _run_updates(self, count: int, batch_shape: Sequence[int], columns: Columns) -> list[Tensor]:
        """Run `count` updates on `columns`, ``[count, *batch, ...]``, or without them on the capturable replay."""
        plan, start, td_errors = self.create_plan(), 0, list[Tensor]()
        # Other updaters may count in Python, as `HardUpdate` does, and other optimizers may read their state.
        is_capturable = type(self.target_updater) in (PolyakUpdate, type(None)) and (
            plan.adam is not None or all(group.get("capturable") for group in self.optimizer.param_groups)
        )
        dependencies: list[Any] = [is_capturable, self.concurrent_streams]
        if (graphs := self._executor.graphs) is not None:
            graphs.uses_concurrent_streams = self.concurrent_streams
            if is_capturable and plan.adam is None:
                self._move_learning_rates_to_device()
                dependencies += [self.optimizer, self.target_updater]
        transitions_per_sample = getattr(self.replay, "transitions_per_sample", 1)
        noise_shape = (2, *batch_shape, transitions_per_sample * (self.loss.noise_size or 0))
        finish_update = partial(self._run_unfused_stages, plan)
        diagnostic_update = select_diagnostic_update(self.updates, count, self.policy_delay)
        with self._executor.create_context(plan, self.tf32, dependencies):
            while start < count:
                size = self._choose_graph_size(count - start) if is_capturable else 1
                actor_flags = tuple(map(self.trains_actor, range(self.updates, self.updates + size)))
                inputs = {key: value[start : start + size] for key, value in columns.items()}
                captured_stages = finish_update if is_capturable else None
                gradients, errors, diagnostics = self._executor.run_sequence(
                    plan, actor_flags, noise_shape, inputs, captured_stages, self.updates == diagnostic_update
                )
                if diagnostics is not None:
                    self.diagnostics = diagnostics
                if not is_capturable:
                    finish_update(gradients)
                self.updates, start = self.updates + size, start + size
                td_errors += [] if errors is None else errors.unbind(0)
        return td_errors

    def _choose_graph_size(self, remaining_count: int) -> int:
        """Return several policy-delay cycles, one cycle or one update: few distinct sizes mean few graphs."""
        cycle = self.policy_delay
        sizes = (max(1, _UPDATES_PER_GRAPH // cycle) * cycle, cycle) if self.updates % cycle == 0 else ()
        return next((size for size in sizes if size <= remaining_count), 1)

    def _run_unfused_stages(self, plan: UpdatePlan, gradients: Gradients | None) -> None:
        if gradients is not None:
            assign_gradients(plan.parameters, gradients)
            self.optimizer.step()
            self.loss.clamp_log_alpha()
        if plan.polyak is None and self.target_updater is not None:
            self.target_updater.step()

    def _move_learning_rates_to_device(self) -> None:
        """Replace each learning rate by a tensor, so that a captured optimizer follows its changes."""
        for group_index, group in enumerate(self.optimizer.param_groups):
            if group_index not in self._rate_tensors:
                self._rate_tensors[group_index] = torch.zeros((), device=self.device)
            if group["lr"] is not self._rate_tensors[group_index]:
                group["lr"] = self._rate_tensors[group_index].fill_(group["lr"])

    def _reset_metrics(self) -> int:
        self._metric_sums.zero_()
        self.diagnostics = None
        return self.updates

    def _average_metrics(self, first_update: int) -> TensorDictBase:
        """Return the means since `first_update`. Without an actor update, the actor's metrics keep their values."""
        if actor_update_count := sum(map(self.trains_actor, range(first_update, self.updates))):
            self._actor_metrics = self._metric_sums[1:] / actor_update_count
        means = (self._metric_sums[0] / (self.updates - first_update), *self._actor_metrics.clone())
        return TensorDict(dict(zip(METRIC_NAMES, means, strict=True)))


def _draw_seed() -> int:
    return int(torch.randint(RANDOM_INTEGER_LIMIT, (), device="cpu"))

"""The training loop."""

import copy
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.record.loggers import Logger
from torchrl.trainers import Trainer

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import RunConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.interfaces import Learner, Replay, RolloutSource
from tqc_torchrl.learner.drop_tuner import DropTuner
from tqc_torchrl.persistence.policy_file import save_policy
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.ranks import RankGroup
from tqc_torchrl.rollouts import ENV_INDEX, count_frames
from tqc_torchrl.training.episodes import EpisodeStatistics
from tqc_torchrl.training.evaluation import Evaluator, read_best_return
from tqc_torchrl.training.lifecycle import RunLifecycle
from tqc_torchrl.training.metrics import MetricsRecorder
from tqc_torchrl.training.progress import Progress
from tqc_torchrl.training.publishing import DeviceWeightPublisher, WeightPublisher
from tqc_torchrl.training.saved_run import load_loss_state
from tqc_torchrl.training.schedule import compute_learning_rate_scale, count_scheduled_updates

CALLBACK_EVENTS = ("on_train_start", "on_evaluation", "on_checkpoint", "on_train_end")

_MIN_FRAMES_PER_METRICS_ROW, _MIN_STEPS_PER_METRICS_ROW = 1_000, 32
_MAX_UPDATES_BETWEEN_STOP_CHECKS, _UPDATES_PER_PRETRAINING_ROUND = 64, 256
_MAX_LOGGED_VALUES = 100
_UNSUPPORTED_HOOK_STAGES = {"process_loss": "loss", "optimizer": "optimizer"}
_logger = logging.getLogger(__name__)


class TQCTrainer(Trainer):
    """The trainer that `make_trainer` returns. `policy` is the latest validated policy, and `run` the run directory.

    It calls TorchRL's hook stages, but registers no hooks itself.
    """

    logger: Any
    extra_columns: Sequence[str] = ()

    def __init__(
        self,
        *,
        config: TQCConfig,
        sections: RunConfig,
        run: RunDirectory,
        open_run: Callable[..., None],
        rollout_source: RolloutSource,
        replay: Replay,
        learner: Learner,
        policy: Policy,
        evaluator: Evaluator | None,
        drop_tuner: DropTuner | None,
        logger: Logger | None,
        callbacks: Sequence[object],
        ranks: RankGroup,
    ) -> None:
        super().__init__(
            collector=rollout_source.collector,
            total_frames=config.frames,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=learner.loss,
            replay_buffer=replay.buffer,
            logger=None if ranks.rank else logger,
            progress_bar=False,
            auto_log_optim_steps=False,
            log_interval=0,
        )
        # Trainer keeps every value that hooks log, and shares `_last_log` between instances.
        self._log_dict: dict[str, Any] = defaultdict(partial(deque, maxlen=_MAX_LOGGED_VALUES))
        self._last_log: dict[str, int] = {}
        self.config, self.sections, self.run, self.policy, self.callbacks = config, sections, run, policy, callbacks
        self.rollout_source, self.replay, self.ranks = rollout_source, replay, ranks
        self.evaluator, self.drop_tuner = evaluator, drop_tuner
        self.learner = self.stepper = self.optimization_stepper = learner
        env_count, is_device_resident = rollout_source.env_count, rollout_source.is_device_resident
        self.episodes = EpisodeStatistics(env_count, max(config.eval_episodes, env_count), config.log_info_keys)
        self.metrics = MetricsRecorder(self.episodes, self.extra_columns)
        self._frames_per_row = max(_MIN_FRAMES_PER_METRICS_ROW, _MIN_STEPS_PER_METRICS_ROW * env_count)
        self._count_frames = TensorDictBase.numel if is_device_resident else count_frames
        self.publisher = (DeviceWeightPublisher if is_device_resident else WeightPublisher)(
            learner, rollout_source, self.metrics, policy.actor, sections.learner, sections.evaluation.average_policy
        )
        self.progress = Progress(
            config.quiet or ranks.rank > 0, on_broken_output=partial(self.interrupt, "closed standard output")
        )
        self.lifecycle = RunLifecycle(self, open_run)
        self.collected_frames, self.logged_frames, self.interrupt_reason = 0, 0, ""
        self.is_storing_rollout = self.is_updating = self.is_exhausted = False
        self._previously_discarded_count, self._displayed_returns = 0, dict[str, float]()
        self._source_state_before_evaluation: dict[str, Any] | None = None
        self._has_announced_compilation = not config.compile

    def train(self) -> dict[str, float]:
        """Train until `frames`, a stop request or a signal, save a checkpoint, and return the final metrics."""
        with self.lifecycle.manage_run():
            for rollout in self._iterate_rollouts():
                rollout = self._process_batch_hook(rollout)
                self.collected_frames += self._count_frames(rollout)
                self.episodes.record_rollout(rollout)
                self.learner.update_normalizers(rollout)
                self.replay.add_rollout(rollout)
                self.tune_truncation(rollout)
                self.is_storing_rollout = False
                self.finish_iteration(rollout)
        return self.metrics.get_latest_values() | {"frames": self.collected_frames, "updates": self.learner.updates}

    def pretrain(self) -> None:
        """Make the remaining `pretrain_updates`, in rounds that are each validated and may be checkpointed."""
        total, round_size = self.sections.learner.pretrain_updates, _UPDATES_PER_PRETRAINING_ROUND
        if not total or self.collected_frames:
            return
        self.progress.print_message(f"Pretraining: {total:,} updates on {len(self.replay_buffer):,} transitions.")
        with closing(self.progress.create_subtask("updates", self.learner.updates, total)) as progress:
            while self.learner.updates < total:
                round_end = min(total, (self.learner.updates // round_size + 1) * round_size)
                if self.ranks.reduce_any(self._stop_training) or not self.run_updates(None, round_end):
                    return
                self.publish_weights()
                progress.update(round_end, {}, force_refresh=False)
                self.lifecycle.save_checkpoint_if_due()
        self.publish_weights()  # An asynchronous learner's weights are otherwise one round late.

    def finish_iteration(self, rollout: TensorDictBase | None) -> None:
        """Update, publish, evaluate and checkpoint. `rollout` is None when a resumed run repeats this step."""
        if self.run_updates(rollout):
            self.publish_weights()
            if self.evaluate_and_log_if_due():
                self._post_steps_hook()
                if rollout is not None:
                    self._post_steps_log_hook(rollout)
                self.lifecycle.save_checkpoint_if_due()

    def tune_truncation(self, rollout: TensorDictBase) -> None:
        if self.drop_tuner is not None and self.learner.updates:  # Warm-up frames do not show the policy's return.
            self.drop_tuner.observe(rollout, lambda: self.learner.copy_to_host([])())
            loss = self.loss_module
            loss.top_quantiles_to_drop_per_net = self.ranks.broadcast(lambda: loss.top_quantiles_to_drop_per_net)

    def run_updates(self, rollout: TensorDictBase | None, total: int | None = None) -> bool:
        """Update as scheduled, or up to `total`, between TorchRL's optimization stages. False if interrupted."""
        if rollout is not None:
            self._pre_steps_log_hook(rollout)
            self._pre_optim_hook()
            self._pre_epoch_log_hook(rollout)
            self._pre_epoch_hook(rollout)
        self.learner.set_learning_rate_scale(compute_learning_rate_scale(self.sections.learner, self.collected_frames))
        has_update_hooks = any(
            (self._process_optim_batch_ops, self._post_loss_ops, self._post_optim_ops, self._post_optim_log_ops)
        )
        results: list[TensorDictBase] = []
        while pending_count := self.count_pending_updates() if total is None else total - self.learner.updates:
            if results and self.ranks.reduce_any(bool(self.interrupt_reason)):
                return False
            self._announce_compilation()
            count = 1 if has_update_hooks else min(pending_count, _MAX_UPDATES_BETWEEN_STOP_CHECKS)
            self.is_updating = True
            results.append(self._update_with_hooks() if has_update_hooks else self.learner.update_from_replay(count))
            self.is_updating = False
            self.publisher.record_updates(count, results[-1])
        if rollout is not None:
            self._post_epoch_log_hook(rollout)
            self._post_epoch_hook()
            if results and self._post_optim_complete_log_ops:
                mean_metrics = results[0].apply(lambda *values: sum(values) / len(values), *results[1:])
                self._post_optim_complete_log_hook(self.learner.updates, mean_metrics)
        return True

    def count_pending_updates(self) -> int:
        count = count_scheduled_updates(self.sections.learner, self.collected_frames) - self.learner.updates
        if count <= 0 or self.collected_frames < (self.collector.init_random_frames or 0):
            return 0
        return count if self.learner.updates or len(self.replay) else 0  # The length may be a host read.

    def publish_weights(self) -> None:
        self.publisher.publish(self.collected_frames, self.is_warming_up)

    def evaluate_and_log_if_due(self) -> bool:
        """Write a row of metrics if one is due. Returns False if its evaluation was interrupted."""
        is_final = self.collected_frames >= self.total_frames or self.is_exhausted
        is_evaluation_due = is_final or self._has_crossed(self.sections.evaluation.eval_every)
        if (evaluation := self._evaluate(is_final) if is_evaluation_due else {}) is None:
            return False
        if is_evaluation_due or self._has_crossed(self._frames_per_row):
            self._write_metrics_row(evaluation)
        self.logged_frames = self.collected_frames
        self.progress.update(self.collected_frames, self._displayed_returns, force_refresh=is_evaluation_due)
        if evaluation:
            self.run_callbacks("on_evaluation", dict.fromkeys(self.metrics.columns, math.nan) | self.metrics.rows[-1])
        return True

    def pop_extra_metrics(self) -> dict[str, float]:
        """Return the values of a subclass's `extra_columns` since the previous row."""
        return {}

    @property
    def is_warming_up(self) -> bool:
        return self.collected_frames < self.sections.collection.warm_up_frames

    @property
    def has_reached_target(self) -> bool:
        target, rows = self.sections.evaluation.target_return, self.metrics.rows
        return target is not None and bool(rows) and rows[-1].get("eval_return", -math.inf) >= target

    @property
    def is_finished(self) -> bool:
        return self.logged_frames >= self.total_frames or self.has_reached_target

    def interrupt(self, reason: str) -> None:
        """Like `request_stop`, but without completing the current updates or evaluation. Resuming completes them."""
        self.interrupt_reason = reason
        self.request_stop(reason)

    def register_op(self, dest: str, op: Callable[..., Any], **kwargs: Any) -> None:
        if dest in _UNSUPPORTED_HOOK_STAGES:
            raise InputError(
                f"A {dest!r} hook cannot run inside the fused update. "
                f"Use make_trainer(config, {_UNSUPPORTED_HOOK_STAGES[dest]}=...) instead."
            )
        super().register_op(dest, op, **kwargs)

    def run_callbacks(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(self, *arguments)

    def run_setup_hooks(self) -> None:
        self._setup_hook()

    def run_shutdown_hooks(self) -> None:
        self._shutdown_hook()

    def save_checkpoint(self) -> None:
        self.lifecycle.save_checkpoint()

    def save_last_policy(self, **metadata: float) -> None:
        self.run.verify_ownership()
        self.policy.metadata = {"frames": self.collected_frames, "alpha": self.publisher.alpha, **metadata}
        if not self.ranks.rank:
            save_policy(self.policy, self.run.last_policy)

    def close(self) -> None:
        """Stop the workers, close the envs that the trainer created and unlock the run directory."""
        self.lifecycle.close()

    def __del__(self) -> None:
        """Override `Trainer.__del__`, which would close an env or a collector that belongs to the caller."""

    def state_dict(self) -> dict[str, Any]:
        self.publisher.flush(self.collected_frames)
        # The envs are ahead of the replay if a rollout was collected but not stored.
        source_state = self._source_state_before_evaluation or self.rollout_source.state_dict()
        return {
            "frames": self.collected_frames,
            "logged_frames": self.logged_frames,
            "discarded_count": self._previously_discarded_count + self.rollout_source.discarded_count,
            "learner": self.learner.state_dict(),
            "loss": self.loss_module.state_dict(),
            "policy_state": self.publisher.state_dict(),
            "metrics": self.metrics.state_dict(),
            "drop_tuner": None if self.drop_tuner is None else self.drop_tuner.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in self._modules.items()},
            "rollout_source": None if self.is_storing_rollout else source_state,
            "random": self.lifecycle.get_random_state(),
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The tensors map the checkpoint file, which rotation will delete.
        state = copy.deepcopy({name: value for name, value in state_dict.items() if name != "replay"})
        self.collected_frames, self.logged_frames = state["frames"], state["logged_frames"]
        self._previously_discarded_count, self.lifecycle.saved_random_state = state["discarded_count"], state["random"]
        load_loss_state(self.loss_module, state["loss"], self.run.path)  # First, since it detects a different env.
        self.replay.load_state_dict(state_dict["replay"])
        self.learner.load_state_dict(state["learner"])
        self.publisher.load_state_dict(state["policy_state"])
        self.metrics.load_state_dict(state["metrics"])
        if self.drop_tuner is not None and state["drop_tuner"] is not None:
            self.drop_tuner.load_state_dict(state["drop_tuner"])
        for name in self._modules.keys() & state["hooks"].keys():
            self._modules[name].load_state_dict(state["hooks"][name])
        if state["rollout_source"] is not None:
            self.rollout_source.load_state_dict(state["rollout_source"])
        else:
            _logger.warning("The checkpoint has no state for these envs, so the run continues with fresh episodes.")

    def _iterate_rollouts(self) -> Iterator[TensorDictBase]:
        self.pretrain()
        if self.logged_frames < self.collected_frames:  # The checkpoint was written during updates or an evaluation.
            self.finish_iteration(None)
        rollouts = None
        while not (self.is_finished or self.ranks.reduce_any(self._stop_training) or self.is_exhausted):
            rollouts = rollouts or iter(self.rollout_source)
            if (rollout := next(rollouts, None)) is not None:
                self.is_storing_rollout = True
                yield rollout
            elif not self._stop_training:  # A user's collector can end early.
                self.is_exhausted = True
                self.evaluate_and_log_if_due()

    def _process_batch_hook(self, batch: TensorDictBase) -> TensorDictBase:
        """Restore the ``[env, time]`` shape and the keys of `batch`, if the hooks flattened it or selected keys."""
        if not self._batch_process_ops:
            return batch
        result = super()._process_batch_hook(batch.copy())
        if result.shape in (batch.shape, (batch.numel(),)):
            return batch.update(result.reshape(batch.shape))
        if result.ndim != 2 or result.get(ENV_INDEX, None) is None:
            raise InputError(
                f"A batch_process hook changed the rollout's shape from {list(batch.shape)} to {list(result.shape)}. "
                "To discard steps, set ('collector', 'mask') to False."
            )
        return result

    def _process_optim_batch_hook(self, batch: TensorDictBase) -> TensorDictBase:
        self._last_batch = super()._process_optim_batch_hook(batch)
        return self._last_batch

    def _update_with_hooks(self) -> TensorDictBase:
        metrics = self.learner.update_with_hooks(self)
        self.is_updating = False
        self._post_optim_hook()
        self._post_optim_log(self._last_batch)
        return metrics

    def _evaluate(self, is_final: bool) -> dict[str, float] | None:
        self.publisher.flush(self.collected_frames)
        if self.evaluator is None:
            return {}
        if is_final and self.evaluator.uses_training_envs:
            self._source_state_before_evaluation = copy.deepcopy(self.rollout_source.state_dict())
        with self.metrics.pause_timer():
            evaluation = self.evaluator.evaluate(
                self.policy, self.episodes.get_recent_returns(), is_final, lambda: bool(self.interrupt_reason)
            )
            # Every rank evaluates, so that none waits past its timeout, and all adopt rank 0's result.
            if self.ranks.reduce_any(evaluation is None):
                return None
            if (evaluation := self.ranks.broadcast(lambda: evaluation)) and not self.ranks.rank:
                self.save_last_policy(eval_return=evaluation["eval_return"])
                if evaluation["eval_return"] > read_best_return(self.run.best_policy):
                    save_policy(self.policy, self.run.best_policy)
        return evaluation

    def _write_metrics_row(self, evaluation: dict[str, float]) -> None:
        counters = {
            "frames": self.collected_frames,
            "updates": self.learner.updates,
            "learning_rate": self.learner.get_learning_rate(),
            "drop_per_critic": self.loss_module.top_quantiles_to_drop_per_net,
            "discarded_transitions": self._previously_discarded_count
            + sum(self.ranks.gather(self.rollout_source.discarded_count)),
        }
        row = self.metrics.add_row(counters | evaluation | self.pop_extra_metrics())
        self.logged_frames = self.collected_frames
        if not self.ranks.rank:
            self.run.append_metrics(self.metrics.columns, row)
        for column, label in (("train_return", "return"), ("eval_return", "eval return")):
            if column in row:
                self._displayed_returns[label] = row[column]
        if self.logger is not None:
            self.logger.log_metrics({name: value for name, value in row.items() if name != "frames"}, row["frames"])

    def _has_crossed(self, interval: int) -> bool:
        return interval > 0 and self.collected_frames // interval > self.logged_frames // interval

    def _announce_compilation(self) -> None:
        if not self._has_announced_compilation:  # Otherwise the first update looks like a hang.
            self._has_announced_compilation = True
            self.progress.print_message("Compiling the update. For new networks that can take a minute.")

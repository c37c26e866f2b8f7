"""Everything around the loop: the run directory, process state, signals, and a checkpoint on every exit."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torchrl.trainers import Trainer

from tqc_torchrl.error_messages import TRACEBACK_FILE, describe_env_error
from tqc_torchrl.errors import DivergenceError, InputError, TQCError, TrainingError, WorkerEnvError
from tqc_torchrl.files import write_bytes_atomically
from tqc_torchrl.persistence.checkpoints import load_checkpoint, validate_checkpoint_state
from tqc_torchrl.precision import raise_malloc_trim_threshold
from tqc_torchrl.ranks import is_communication_error
from tqc_torchrl.runtime import derive_seed, get_random_state, isolate_process_state, restore_random_state
from tqc_torchrl.training.backup import LearnerBackup
from tqc_torchrl.training.distributed import complete_checkpoint, gather_checkpoint, get_rank_seed
from tqc_torchrl.training.loggers import LoggerGroup
from tqc_torchrl.training.provenance import describe_runtime
from tqc_torchrl.training.resources import choose_thread_count
from tqc_torchrl.training.schedule import count_scheduled_updates
from tqc_torchrl.training.signals import handle_stop_signals

_logger = logging.getLogger(__name__)


class RunLifecycle:
    """Manages one `TQCTrainer`. `open_run` locks the run directory and writes its config. Nothing is written before."""

    def __init__(self, trainer: Trainer, open_run: Callable[..., None]) -> None:
        self._trainer, self._open_run, self._backup = trainer, open_run, LearnerBackup(trainer.learner)
        self.resources: list[Any] = [trainer.replay, trainer.learner, trainer.evaluator, trainer.rollout_source]
        self.saved_random_state: dict[str, Any] | None = None
        self._has_run, self._last_checkpoint_time = False, time.monotonic()
        self._checkpoint_count, self._loggers = 0, LoggerGroup()

    @contextmanager
    def manage_run(self) -> Iterator[None]:
        trainer, config = self._trainer, self._trainer.config
        if self._has_run:
            raise InputError(f"This trainer has run. Use resume_trainer({str(trainer.run.path)!r}, frames=...).")
        self._has_run = True
        seed = derive_seed(get_rank_seed(config.seed, trainer.ranks), "training", trainer.collected_frames)
        with ExitStack() as stack:
            stack.enter_context(isolate_process_state(seed, choose_thread_count(trainer.sections)))
            stack.callback(self.close)
            if trainer.is_finished:
                trainer.progress.print_message(f"{trainer.run.path} is finished: {trainer.collected_frames:,} frames.")
                yield
                return
            stack.push(self._finish_loggers)  # After the signal handlers are restored, so that Ctrl-C ends its wait.
            stack.enter_context(handle_stop_signals(trainer.interrupt))
            self._start()
            stack.callback(trainer.run_shutdown_hooks)
            try:
                trainer.run_callbacks("on_train_start")
                yield
                self._validate_update_count()
                self.save_checkpoint()
            except BaseException as error:
                self._save_after_failure(error)
                raise
            trainer.replay.flush()
            trainer.run_callbacks("on_train_end")
            self._print_outcome()

    def save_checkpoint_if_due(self) -> None:
        self._trainer.run.verify_ownership()
        self._backup.save_if_due()
        minutes = (time.monotonic() - self._last_checkpoint_time) / 60
        if self._trainer.ranks.reduce_any(minutes >= self._trainer.sections.runtime.checkpoint_minutes):
            self.save_checkpoint()

    def save_checkpoint(self, can_communicate: bool = True) -> None:
        trainer, state = self._trainer, self._trainer.state_dict()
        if not self._backup.is_valid_state(state["loss"], state["learner"]):
            raise DivergenceError(f"The networks or the optimizer hold NaN or infinity at frame {state['frames']}.")
        if can_communicate:
            state = gather_checkpoint(state, trainer.ranks)
        else:
            state = complete_checkpoint(state, trainer.ranks, lambda: load_checkpoint(trainer.run.checkpoints))
        self._last_checkpoint_time = time.monotonic()
        if not trainer.ranks.rank:
            path = trainer.run.save_checkpoint(trainer.collected_frames, state)
            self._checkpoint_count += 1
            trainer.save_last_policy()
            self._last_checkpoint_time = time.monotonic()
            trainer.run_callbacks("on_checkpoint", path)

    def get_random_state(self) -> dict[str, Any]:
        return get_random_state(self._trainer.loss_module.device)

    def close(self) -> None:
        trainer = self._trainer
        with ExitStack() as stack:  # Each resource is released even if another one fails to close.
            stack.callback(trainer.run.unlock)
            for resource in self.resources:
                if resource is not None:
                    stack.callback(resource.close)
            trainer.progress.close()

    def _start(self) -> None:
        trainer, config, loss = self._trainer, self._trainer.config, self._trainer.loss_module
        validate_checkpoint_state({name: value for name, value in trainer.state_dict().items() if name != "replay"})
        trainer.learner.apply_trainer_settings(trainer)
        trainer.ranks.broadcast(self._open_outputs)
        raise_malloc_trim_threshold()
        if self.saved_random_state is not None:
            restore_random_state(self.saved_random_state, loss.device)
        origin = f" from frame {trainer.collected_frames:,}" if trainer.collected_frames else ""
        ranks = f" on {trainer.ranks.size} ranks" if trainer.ranks.size > 1 else ""
        trainer.progress.print_message(
            f"Training on {config.env}{origin}: preset {config.preset} ({loss.num_qvalue_nets} critics, "
            f"d {'tuned from' if config.auto_drop else '='} {loss.top_quantiles_to_drop_per_net:.3g}), "
            f"{config.frames:,} frames, seed {config.seed}, "
            f"{trainer.learner.device}{ranks}, {'compiled' if config.compile else 'eager'}, into {trainer.run.path}"
        )
        if trainer.evaluator is not None and trainer.evaluator.uses_training_envs and config.eval_every:
            trainer.progress.print_message(
                f"There is one env instance, so eval_return is the mean return of the last "
                f"{trainer.episodes.window_size:,} training episodes."
                + ("" if trainer.evaluator.envs is None else " Evaluation episodes run only at the end.")
            )
        trainer.progress.start(trainer.collected_frames, config.frames)
        trainer.publisher.send_weights(trainer.is_warming_up)
        trainer.run_setup_hooks()
        self._backup.save_if_due()
        self._last_checkpoint_time = time.monotonic()
        trainer.metrics.start_timer()

    def _open_outputs(self) -> None:
        trainer = self._trainer
        self._open_run(**describe_runtime(trainer.learner.device))
        # Rows written after the checkpoint describe frames that will be collected again.
        trainer.run.write_metrics(trainer.metrics.columns, trainer.metrics.rows)
        self._loggers = LoggerGroup(trainer.logger)
        self._loggers.open(trainer.config, trainer.run, trainer.logged_frames)
        trainer.logger = self._loggers or None

    def _finish_loggers(self, error_type: type[BaseException] | None, *_: Any) -> None:
        has_failed = error_type is not None and issubclass(error_type, Exception)
        self._loggers.finish("FAILED" if has_failed else "FINISHED" if self._trainer.is_finished else "KILLED")

    def _validate_update_count(self) -> None:
        trainer = self._trainer
        scheduled_count = count_scheduled_updates(trainer.sections.learner, trainer.total_frames)
        has_ended = trainer.is_exhausted or trainer.logged_frames >= trainer.total_frames
        if trainer.learner.updates or not scheduled_count or not has_ended:
            return
        if trainer.is_exhausted:
            cause = f"the collector ended after {trainer.collected_frames:,} frames, during the warm-up"
        elif not len(trainer.replay):
            cause = "the replay buffer is empty"
        else:
            cause = f"the collector's init_random_frames is {trainer.collector.init_random_frames:,}"
        raise TrainingError(f"None of the {scheduled_count:,} scheduled updates was made: {cause}.")

    def _save_after_failure(self, error: BaseException) -> None:
        """Checkpoint the last valid state. A `TrainingError` is raised again with the location of the results."""
        trainer, previous_count = self._trainer, self._checkpoint_count
        with suppress(TrainingError):  # A lost directory is replaced by this call.
            trainer.run.verify_ownership()
        try:
            try:
                if isinstance(error, DivergenceError) or trainer.is_updating:
                    self._roll_back()
                self.save_checkpoint(can_communicate=isinstance(error, DivergenceError))  # All ranks diverge at once.
            except DivergenceError:
                self._roll_back()
                self.save_checkpoint(can_communicate=False)
        except Exception as save_error:  # The original error takes precedence.
            outcome = "" if str(save_error) == str(error) else f"No checkpoint was saved: {save_error}"
            with suppress(TrainingError):
                trainer.save_last_policy()
        if self._checkpoint_count > previous_count:  # Even if an `on_checkpoint` callback has failed since.
            outcome = f"The last valid state is saved in {trainer.run.path}."
        if trainer.ranks.rank:
            outcome = f"This is rank {trainer.ranks.rank}."
        if trainer.ranks.size > 1 and is_communication_error(error):
            timeout = trainer.sections.collection.worker_timeout
            raise TrainingError(f"Another rank exited, or did not respond for {timeout:g} s. {outcome}") from error
        if isinstance(error, WorkerEnvError):
            outcome = f"{outcome} {self._save_traceback(error.traceback_text)}"
        if isinstance(error, TrainingError):
            raise TrainingError(f"{error} {outcome}".strip()) from error
        if outcome:
            error.add_note(outcome)
        # With this note, the command line reports the error in one line.
        if describe_env_error(error) and (note := self._save_traceback("".join(traceback.format_exception(error)))):
            error.add_note(note)

    def _save_traceback(self, text: str) -> str:
        """Return a sentence that names the written file, or "" if this rank cannot write it."""
        run = self._trainer.run
        if not self._trainer.ranks.rank:
            with suppress(TQCError):
                write_bytes_atomically(run.root / TRACEBACK_FILE, text.encode(errors="backslashreplace"))
                return f"The traceback is in {run.path / TRACEBACK_FILE}."
        return ""

    def _roll_back(self) -> None:
        self._trainer.publisher.discard_pending()
        self._trainer.is_updating = False
        self._backup.restore()

    def _print_outcome(self) -> None:
        trainer, progress = self._trainer, self._trainer.progress
        progress.close()
        stop_message = f"Stopped at frame {trainer.collected_frames:,}. {trainer.run.resume_hint}"
        if not trainer.is_finished and progress.quiet and not (trainer.config.quiet or trainer.ranks.rank):
            _logger.warning("Standard output was closed. %s", stop_message)
        elif not trainer.is_finished:
            progress.print_message(stop_message)
        elif trainer.learner.updates <= trainer.config.pretrain_updates:
            period = " after pretraining" if trainer.learner.updates else ""
            random_frames = trainer.config.random_frames
            progress.print_message(f"No update was scheduled{period}: random_frames is {random_frames:,}.")
        progress.print_message(f"The policy is in {trainer.run.path / trainer.run.last_policy.name}")

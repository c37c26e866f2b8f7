"""Sends a run's settings and metrics to TensorBoard, Weights & Biases, MLflow and the user's own logger."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from torchrl.record.loggers import Logger, TensorboardLogger, WandbLogger

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.tracking import remove_credentials, resolve_mlflow_uri
from tqc_torchrl.errors import summarize_error
from tqc_torchrl.extras import require_extra
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.training.mlflow_logger import FINISH_TIMEOUT_SECONDS, BackgroundMLFlowLogger, RunStatus

_logger = logging.getLogger(__name__)


def validate_logger_requirements(config: TQCConfig) -> None:
    for name in ("tensorboard", "wandb", "mlflow"):
        if getattr(config, name):
            require_extra(name, name)
    if config.mlflow:
        resolve_mlflow_uri(config.mlflow)


class LoggerGroup:
    """Forwards each call to several TorchRL loggers. An exception becomes one warning per logger and method.

    Other attributes, such as `experiment`, are those of the first logger: the user's, if there is one.
    """

    def __init__(self, custom_logger: Logger | None = None) -> None:
        self._loggers: dict[str, Any] = {} if custom_logger is None else {"custom": custom_logger}
        self._reported_failures: set[tuple[str, str]] = set()

    def __getattr__(self, name: str) -> Any:
        if name in ("log_scalar", "log_hparams", "log_histogram", "log_video", "log_str"):
            return partial(self._call_each, name)
        if name.startswith("_") or not self._loggers:
            raise AttributeError(name)
        return getattr(next(iter(self._loggers.values())), name)

    def __len__(self) -> int:
        return len(self._loggers)

    def open(self, config: TQCConfig, run: RunDirectory, frames: int) -> None:
        """Start or continue, from `frames`, the loggers that `config` names, and send `config` to all."""
        group_directory = run.get_untrusted_directory()
        group = None if group_directory == run.root else group_directory.name
        name = "/".join(filter(None, [group, run.root.resolve().name]))
        on_error = partial(self._report_failure, "mlflow", "upload")
        factories: dict[str, Callable[[], Logger]] = {
            "tensorboard": lambda: _RunTensorboardLogger(str(run.root), frames),
            "wandb": lambda: _RunWandbLogger(config, run, name, group),
            "mlflow": lambda: BackgroundMLFlowLogger(config.env, config.mlflow or "", run.id, name, group, on_error),
        }
        with isolate_process_state():  # A client may draw from the global generators.
            for key, create_logger in factories.items():
                if getattr(config, key):
                    with self._catch_failure(key, "start"):
                        self._loggers[key] = create_logger()
            self.log_hparams(_get_hyperparameters(config))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for key, logger in self._loggers.items():
            with self._catch_failure(key, "log_metrics"):
                # A user's logger may implement only `log_scalar`, which the base class calls.
                getattr(type(logger), "log_metrics", Logger.log_metrics)(logger, dict(metrics), step)

    def finish(self, status: RunStatus) -> None:
        """Close the loggers that `open` started. The user's own stays open."""
        for key in [key for key in self._loggers if key != "custom"]:
            with self._catch_failure(key, "finish"):
                self._loggers.pop(key).finish(status)

    def _call_each(self, method: str, *arguments: Any, **keywords: Any) -> None:
        for key, logger in self._loggers.items():
            with self._catch_failure(key, method):
                getattr(logger, method)(*arguments, **keywords)

    @contextmanager
    def _catch_failure(self, key: str, operation: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report_failure(key, operation, error)

    def _report_failure(self, key: str, operation: str, error: Exception) -> None:
        if (key, operation) not in self._reported_failures:
            self._reported_failures.add((key, operation))
            cause = remove_credentials(summarize_error(error))
            _logger.warning("The %s logger failed in %s, which does not affect training. %s", key, operation, cause)


def _get_hyperparameters(config: TQCConfig) -> dict[str, bool | int | float | str]:
    """Return the settings that are not None, in types that every logger accepts."""
    values = asdict(config)
    values |= {f"env_kwargs.{name}": value for name, value in values.pop("env_kwargs").items()}
    return {
        name: value if isinstance(value, bool | int | float | str) else json.dumps(value, default=str)
        for name, value in values.items()
        if value is not None
    }


class _RunTensorboardLogger(TensorboardLogger):
    def __init__(self, run_directory: str, frames: int) -> None:
        self._first_step = frames + 1
        super().__init__("tensorboard", run_directory)

    def _create_experiment(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # Hides the events after the checkpoint, whose frames will be collected again.
        return SummaryWriter(f"{self.log_dir}/{self.exp_name}", purge_step=self._first_step)

    def log_hparams(self, cfg: dict[str, Any]) -> None:
        """TorchRL's version writes them to a separate run, which has no metrics."""
        from torch.utils.tensorboard.summary import hparams

        for summary in hparams(cfg, dict.fromkeys(["eval_return", "train_return"])):
            self.experiment.file_writer.add_summary(summary, self._first_step)

    def finish(self, status: RunStatus) -> None:
        self.close()


class _RunWandbLogger(WandbLogger):
    def __init__(self, config: TQCConfig, run: RunDirectory, name: str, group: str | None) -> None:
        import wandb

        entity, _, project = (config.wandb or "").rpartition("/")
        settings: dict[str, Any] = {"silent": True} if config.quiet else {}
        super().__init__(
            name,
            save_dir=run.root,
            id=run.id,
            project=project,
            entity=entity or None,
            group=group,
            reinit="create_new",  # Leaves a run of the caller's own untouched.
            settings=wandb.Settings(finish_timeout=FINISH_TIMEOUT_SECONDS, **settings),
            log_env_packages=False,  # They would be stored under "env", which is one of our settings.
        )

    def finish(self, status: RunStatus) -> None:
        self.experiment.finish(exit_code=int(status == "FAILED"))

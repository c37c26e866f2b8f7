"""An MLflow logger that continues its run after a resume, and never makes the training loop wait for the server."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, Literal

from filelock import FileLock
from torchrl.record.loggers import Logger, MLFlowLogger

from tqc_torchrl.config.tracking import get_sqlite_path, resolve_mlflow_uri

RunStatus = Literal["FINISHED", "KILLED", "FAILED"]

FINISH_TIMEOUT_SECONDS = 60.0
_RETRY_SECONDS = 30.0
_MAX_METRICS_PER_REQUEST = 1_000
_RUN_ID_TAG = "tqc.run_id"


class BackgroundMLFlowLogger(MLFlowLogger):
    """Logs to the MLflow run that is tagged with `run_id`, and creates it if there is none.

    A thread makes the requests, because the client retries for minutes when the server is down. After a failure it
    calls `on_error`, and keeps the metrics for the next attempt. It uses none of MLflow's global state, so the
    caller's own tracking URI and active run are unaffected.
    """

    def __init__(
        self, exp_name: str, uri: str, run_id: str, name: str, group: str | None, on_error: Callable[[Exception], None]
    ) -> None:
        import mlflow

        # MLflow would print the run's URL, with any credentials in MLFLOW_TRACKING_URI.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self._mlflow, self._uri, self._name, self._on_error = mlflow, resolve_mlflow_uri(uri), name, on_error
        self._tags = {_RUN_ID_TAG: run_id} | ({"tqc.group": group} if group else {})
        self._pending_metrics: deque[Any] = deque()
        self._pending_parameters: deque[dict[str, str]] = deque()
        self._client: Any = None
        self._final_status: RunStatus | None = None
        self._has_work, self._is_finishing = threading.Event(), threading.Event()
        Logger.__init__(self, os.environ.get("MLFLOW_EXPERIMENT_NAME") or exp_name, uri)
        self._thread = threading.Thread(target=self._upload_until_finished, name="mlflow", daemon=True)
        self._thread.start()

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        self.log_metrics({name: value}, step)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        timestamp, create_metric = int(time.time() * 1000), self._mlflow.entities.Metric
        for name, value in metrics.items():
            self._pending_metrics.append(create_metric(_convert_name(name), float(value), timestamp, step or 0))
        self._has_work.set()

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        self._pending_parameters.append({_convert_name(name): str(value) for name, value in cfg.items()})
        self._has_work.set()

    def log_video(self, name: str, video: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Videos are not sent to MLflow.")

    def finish(self, status: RunStatus) -> None:
        self._final_status = status
        self._is_finishing.set()
        self._has_work.set()
        self._thread.join(FINISH_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            raise TimeoutError(f"MLflow did not confirm the upload within {FINISH_TIMEOUT_SECONDS:g} s.")

    def _create_experiment(self) -> None:
        """`experiment` is None until the thread has connected, and then the MLflow run."""

    def _upload_until_finished(self) -> None:
        status = None
        while status is None:
            self._has_work.wait()
            self._has_work.clear()
            status = self._final_status
            try:
                self._upload_pending()
                if status is not None:
                    self._client.set_terminated(self.experiment.info.run_id, status)
            except Exception as error:
                self._on_error(error)
                self._is_finishing.wait(_RETRY_SECONDS)
                self._has_work.set()

    def _upload_pending(self) -> None:
        if not self._client:
            with _lock_database(self._uri):
                client = self._mlflow.MlflowClient(self._uri)
                self.experiment: Any = self._open_run(client)
            self._client = client
        run_id, entities = self.experiment.info.run_id, self._mlflow.entities
        while self._pending_parameters:
            # A parameter is immutable, so a value that a resume changed, such as frames, becomes a tag.
            saved, values = self._client.get_run(run_id).data.params, self._pending_parameters[0].items()
            parameters = [entities.Param(name, value) for name, value in values if name not in saved]
            tags = [entities.RunTag(f"resumed.{key}", value) for key, value in values if saved.get(key, value) != value]
            self._client.log_batch(run_id, params=parameters, tags=tags, synchronous=True)
            self._pending_parameters.popleft()
        # The copy is atomic, whereas iteration fails if the training thread appends meanwhile.
        while batch := list(islice(self._pending_metrics.copy(), _MAX_METRICS_PER_REQUEST)):
            self._client.log_batch(run_id, metrics=batch, synchronous=True)
            for _ in batch:
                self._pending_metrics.popleft()

    def _open_run(self, client: Any) -> Any:
        experiment = client.get_experiment_by_name(self.exp_name)
        self.id = client.create_experiment(self.exp_name) if experiment is None else experiment.experiment_id
        if runs := client.search_runs([self.id], f"tags.`{_RUN_ID_TAG}` = '{self._tags[_RUN_ID_TAG]}'", max_results=1):
            client.update_run(runs[0].info.run_id, status="RUNNING")
            return runs[0]
        return client.create_run(self.id, tags=self._tags, run_name=self._name)


def _lock_database(uri: str) -> AbstractContextManager[Any]:
    """The runs of a sweep would otherwise create a SQLite database's tables concurrently."""
    path = get_sqlite_path(uri)
    return nullcontext() if path is None else FileLock(f"{path}.lock")


def _convert_name(name: str) -> str:
    """Replace what MLflow rejects, because one invalid name would fail every later request."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) for part in name.split("/") if part)
    return "/".join(parts)[:250].rstrip("/") or "_"

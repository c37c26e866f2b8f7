"""Loggers, against the real clients. conftest.py keeps them offline."""

import json
import os
import socket
import threading
from importlib import metadata
from pathlib import Path

import pytest
from helpers import TINY_FLAGS, make_tiny_config, read_metrics, run_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from tqc_torchrl import extras, make_trainer, resume_trainer, train_sweep
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError
from tqc_torchrl.training import mlflow_logger


def read_manifest(run="run"):
    return json.loads(Path(run, "run.json").read_text())


def read_column(name, run="run"):
    return [(int(row["frames"]), pytest.approx(float(row[name]))) for row in read_metrics(run) if row[name]]


def read_mlflow_runs(path):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{os.path.abspath(path)}")
    return client, client.search_runs([client.get_experiment_by_name("Pendulum-v1").experiment_id])


def read_wandb_records(path):
    """Parse the LevelDB log format: a 7-byte file header, then chunks with 7-byte headers in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, data, records = path.read_bytes(), 7, b"", []
    while offset + 7 <= len(content):
        if (remainder := -offset % 32768) and remainder < 7:
            offset += remainder
            continue
        size, chunk_type = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        data, offset = data + content[offset + 7 : offset + 7 + size], offset + 7 + size
        if chunk_type in (1, 4):  # A whole record, or the last part of one.
            records.append(Record.FromString(data))
            data = b""
    return records


def parse_wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_tensorboard_has_the_config_and_hides_values_after_the_checkpoint():
    trainer = make_trainer(make_tiny_config(tensorboard=True, env_kwargs={"g": 9.0}))
    trainer.register_op("shutdown", lambda: trainer.logger.log_scalar("eval_return", 1e6, step=350))
    trainer.train()
    resume_trainer("run", frames=400).train()
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("eval_return")] == read_column("eval_return")
    content = events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert (settings["env_kwargs.g"].number_value, settings["critic_hidden"].string_value) == (9, "[16]")
    assert settings["learning_rate"].number_value == trainer.config.learning_rate


def test_wandb_continues_one_run(request):
    import wandb

    request.addfinalizer(wandb.teardown)  # Stops the client's service process.
    trainer = run_training(wandb="team/project")
    resume_trainer("run", frames=400).train()
    paths = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in paths for record in read_wandb_records(path)]
    runs = [(r.run.run_id, r.run.entity, r.run.project, r.run.display_name) for r in records if r.HasField("run")]
    assert len(paths) == 2 and set(runs) == {(read_manifest()["run_id"], "team", "project", "run")}
    settings = parse_wandb_items(item for record in records for item in record.config.update)
    assert (settings["env"], settings["frames"], settings["gamma"]) == ("Pendulum-v1", 400, trainer.config.gamma)
    rows = [parse_wandb_items(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["eval_return"]) for row in rows] == read_column("eval_return")


def test_mlflow_continues_one_run_from_another_directory_and_after_an_outage(tmp_path, monkeypatch, caplog):
    import mlflow

    main(["train", *TINY_FLAGS, "--frames", "300", "--out", "run", "--mlflow", "sqlite:///mlflow.db"])
    log_batch, is_training_over, has_failed = mlflow.MlflowClient.log_batch, threading.Event(), threading.Event()

    def block_and_fail_once(*arguments, **keywords):
        if not has_failed.is_set():
            has_failed.set()
            assert is_training_over.wait(60)
            raise OSError("Cannot reach https://alice:hunter2@example.invalid/api?token=hunter2")
        log_batch(*arguments, **keywords)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", block_and_fail_once)
    monkeypatch.setattr(mlflow_logger, "_RETRY_SECONDS", 0)
    monkeypatch.chdir("run")
    trainer = resume_trainer(".", frames=400)
    trainer.register_op("post_steps_log", lambda _: {"../odd (name)": 1.0})
    trainer.register_op("shutdown", is_training_over.set)
    trainer.train()
    assert "Cannot reach https://example.invalid/api" in caplog.text and "hunter2" not in caplog.text
    client, (run,) = read_mlflow_runs(tmp_path / "mlflow.db")
    history = client.get_metric_history(run.info.run_id, "eval_return")
    assert [(metric.step, metric.value) for metric in history] == read_column("eval_return", ".")
    assert (run.data.params["frames"], run.data.tags["resumed.frames"], run.info.status) == ("300", "400", "FINISHED")
    assert run.data.metrics["_/odd _name_"] == 1 and mlflow.active_run() is None


@pytest.mark.slow
def test_each_run_of_a_sweep_has_its_own_logger_runs():
    config = make_tiny_config(out="group", mlflow="sqlite:///mlflow.db", wandb="project")
    assert train_sweep(config, seeds=[0, 1], batch_agents=True)
    runs = {run.info.run_name: run.data for run in read_mlflow_runs("mlflow.db")[1]}
    for seed in (0, 1):
        run, directory = runs[f"group/seed-{seed}"], Path(f"group/seed-{seed}")
        assert (run.params["seed"], run.tags["tqc.group"]) == (str(seed), "group")
        assert [(300, run.metrics["q_mean"])] == read_column("q_mean", directory)
        (path,) = directory.glob("wandb/offline-run-*/*.wandb")
        assert {record.run.run_group for record in read_wandb_records(path) if record.HasField("run")} == {"group"}


def test_failing_loggers_warn_once_and_do_not_change_the_run(monkeypatch, caplog):
    class FailingLogger:
        def log_scalar(self, name, value, step=None):
            raise OSError("disk full")

    def fail_to_start(**settings):
        raise RuntimeError("not logged in")

    monkeypatch.setattr("wandb.init", fail_to_start)
    config = make_tiny_config(eval_every=100, wandb="project", tensorboard=True)
    trainer = make_trainer(config, logger=FailingLogger())
    trainer.register_op("post_steps_log", lambda _: {"from_hook": 1.0})
    trainer.train()
    run_training(eval_every=100, out="plain")
    assert read_metrics("run") == read_metrics("plain") and caplog.text.count("not logged in") == 1
    assert caplog.text.count("disk full") == 2  # For the rows, and for the hook.
    assert {"from_hook", "eval_return"} <= set(EventAccumulator("run/tensorboard").Reload().Tags()["scalars"])


@pytest.mark.parametrize(
    "uri",
    [
        "https://alice:hunter2@{address}",
        "https://hunter2@{address}",
        "postgresql+psycopg://alice:hunter2/#? x@{address}/db",
        "mysql://{address}/db?user=alice&Password=hunter2",
        "alice:hunter2@{address}",
    ],
)
def test_credentials_in_the_mlflow_uri_are_refused_without_a_trace(uri, capsys):
    for flags in ([], ["--seeds", "0", "1"]):
        with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(SystemExit, match="2"):
            own_uri = uri.format(address=f"127.0.0.1:{server.getsockname()[1]}")
            main(["train", *TINY_FLAGS, "--frames", "110", "--mlflow", own_uri, *flags])
        assert "mlflow must" in (output := "".join(capsys.readouterr())) and "hunter2" not in output
        assert not os.listdir()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(mlflow="mlruns"), "sqlite:///mlflow.db"),
        (dict(mlflow="auto"), "MLFLOW_TRACKING_URI is not set"),
        (dict(wandb="a/b/c"), "ENTITY/PROJECT"),
        (dict(wandb=""), "ENTITY/PROJECT"),
        (dict(log_info_keys=("a", "a")), "distinct"),
    ],
)
def test_invalid_settings_are_refused(settings, message, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(**settings))


def test_missing_client_is_refused_with_its_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[wandb\]"):
        make_trainer(make_tiny_config(wandb="project"))


def test_manifest_records_the_versions_and_device_of_each_part_of_a_run():
    run_training(frames=120, eval_episodes=0)
    resume_trainer("run", frames=130).train()
    manifest = read_manifest()
    assert manifest["device"] == "cpu" and manifest["versions"]["torchrl"] == metadata.version("torchrl")
    assert "previous_runtimes" not in manifest
    Path("run/run.json").write_text(json.dumps(manifest | {"device": "cuda:1"}))
    resume_trainer("run", frames=140).train()
    (previous,) = (updated := read_manifest()).pop("previous_runtimes")
    assert updated == manifest and (previous["device"], previous["until_frame"]) == ("cuda:1", 130)

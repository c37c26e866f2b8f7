"""Groups of runs: seeds and sweeps."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, TINY_FLAGS, get_subprocess_environment, make_tiny_config, read_metrics, run_training
from test_run_directory import snapshot_files

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.cli import main
from tqc_torchrl.config.sweep import expand_sweep
from tqc_torchrl.config.toml_file import read_config
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.training.sweep import resume_sweep, train_sweep


def test_sweep_trains_cross_product_as_ordinary_runs(capsys):
    sweep = ["--sweep", "preset=fast,small", "n_step=1,3", "--no-batch-agents"]
    main(["train", *TINY_FLAGS, "--frames", "200", "--out", "group", "--quiet", "--seeds", "3", "4", *sweep])
    members = {member.path.name: member.read_config() for member in RunDirectory("group").get_members()}
    assert len(members) == 8 and len({(c.preset, c.n_step, c.seed) for c in members.values()}) == 8
    run_training(frames=200, preset="small", n_step=3, seed=4, num_quantiles=25)
    assert read_metrics("group/preset=small,n_step=3,seed-4") == read_metrics("run")
    assert resume_trainer("group/preset=fast,n_step=1,seed-3", frames=300).train()["frames"] == 300
    with pytest.raises(SystemExit):
        main(["export", "group", "policy.onnx"])
    assert "such as group/preset=fast,n_step=1,seed-3." in capsys.readouterr().err


def test_member_names_are_distinct_file_names():
    sweep = {"env": ["a/b", "a:b"], "critic_hidden": [(8, 8), (88,)], "env_kwargs": [{"path": "../" * 30 + "x" * 40}]}
    assert list(expand_sweep([0], sweep))[1:3] == [
        "env=0,critic_hidden=88,env_kwargs=0,seed-0",
        "env=1,critic_hidden=8x8,env_kwargs=0,seed-0",
    ]


def test_existing_member_directory_is_refused():
    run_training(out="group/seed-0", frames=50)
    before = snapshot_files()
    with pytest.raises(InputError, match="group/seed-0 already exists"):
        train_sweep(make_tiny_config(out="group"), seeds=[1, 0])
    assert snapshot_files() == before


def test_group_is_refused_under_torchrun(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="torchrun"):
        train_sweep(make_tiny_config(), seeds=[0, 1])


@pytest.mark.parametrize("format_version", [1, 2])
def test_older_group_resumes_and_refusals_change_nothing(format_version):
    fixture = ROOT / f"tests/fixtures/format-{format_version}/run"
    seed = read_config(fixture / "config.toml").seed
    shutil.copytree(fixture, f"group/seed-{seed}")
    shutil.copy(fixture / "config.toml", "group")
    Path("group/run.json").write_text(json.dumps({"format_version": format_version, "seeds": [7, seed]}))
    before = snapshot_files()
    for options in ({"frames": 100}, {"frames": 400, "device": "cuda:99"}, {"frames": 400, "env": "Missing-v0"}):
        with pytest.raises(InputError):
            resume_sweep("group", **options)
        assert snapshot_files() == before
    assert resume_sweep("group", frames=300)
    assert [row["frames"] for row in read_metrics(f"group/seed-{seed}")] == ["250", "300"]
    assert load_policy("group/seed-7").metadata["frames"] == 300
    before = snapshot_files()
    assert resume_sweep("group") and snapshot_files() == before


def test_diverging_agent_leaves_other_agents_unchanged():
    config = make_tiny_config(out="group", preset="small")
    with pytest.raises(TrainingError, match=r"1 of the 2 runs in group failed: learning_rate=1e\+30,seed-0\."):
        train_sweep(config, sweep={"learning_rate": [1e30, 1e-3]}, batch_agents=False)
    run_training(preset="small", learning_rate=1e-3)
    assert read_metrics("group/learning_rate=0.001,seed-0") == read_metrics("run")


@contextmanager
def act_after_file_appears(path, action):
    def wait_and_act():
        deadline = time.monotonic() + 300
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.01)
        action()

    (thread := threading.Thread(target=wait_and_act)).start()
    yield
    thread.join()


def test_renamed_group_stops_and_starts_no_further_run(monkeypatch):
    monkeypatch.setattr("tqc_torchrl.training.sweep_planning.get_cpu_count", lambda: 1)
    with (
        act_after_file_appears("group/seed-0/metrics.csv", lambda: os.rename("group", "renamed")),
        pytest.raises(TrainingError, match="group was deleted, renamed or replaced"),
    ):
        train_sweep(make_tiny_config(out="group", frames=10**6), seeds=[0, 1])
    assert not os.path.exists("group") and resume_trainer("renamed/seed-0").collected_frames


def test_member_of_deleted_group_is_saved_outside_the_group():
    config, group = make_tiny_config(out="group/seed-0"), RunDirectory("group")
    group.create(config, seeds=[0])
    trainer = make_trainer(config)
    trainer.register_op("post_steps", lambda: shutil.rmtree("group"))
    with pytest.raises(TrainingError, match="group-recovered/seed-0"):
        trainer.train()
    group.unlock()
    assert not os.path.exists("group") and resume_trainer("group-recovered/seed-0").collected_frames == 50


@pytest.mark.slow
def test_batched_agents_continue_while_one_is_suspended_and_after_it_is_killed():
    def suspend_and_kill_first_agent():
        manifest_path = os.path.abspath("group/seed-0/run.json")
        processes = psutil.Process().children(recursive=True)
        (agent,) = [p for p in processes if manifest_path in [file.path for file in p.open_files()]]
        agent.suspend()
        with act_after_file_appears("group/seed-1/checkpoints", agent.kill):
            pass

    config = make_tiny_config(frames=4_000, eval_every=300, out="group")
    with (
        act_after_file_appears("group/seed-0/policy.npz", suspend_and_kill_first_agent),
        pytest.raises(TrainingError, match=r"1 of the 2 runs in group failed: seed-0 \(killed by signal 9\)"),
    ):
        train_sweep(config, seeds=[0, 1], batch_agents=True)
    assert train_sweep(replace(config, out="undisturbed"), seeds=[0, 1], batch_agents=True)
    assert read_metrics("group/seed-1") == read_metrics("undisturbed/seed-1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send_signal", "signal_number", "batch_agents"),
    [(os.kill, signal.SIGINT, False), (os.killpg, signal.SIGTERM, True)],
    ids=["parent", "process group, batched"],
)
def test_group_is_stopped_and_resumed_together(tmp_path, send_signal, signal_number, batch_agents):
    command = [
        sys.executable,
        "-m",
        "tqc_torchrl",
        "train",
        *TINY_FLAGS,
        "--frames",
        "3000",
        "--eval-every",
        "300",
        "--out",
        "group",
    ]
    command += ["--seeds", "4", "5", "6", "--batch-agents", str(batch_agents)]
    options = dict(env=get_subprocess_environment(), stdout=subprocess.PIPE, text=True, process_group=0)
    with subprocess.Popen(command, **options) as process:
        while not (tmp_path / "group/seed-4/policy.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        send_signal(process.pid, signal_number)
        assert process.communicate()[0].endswith("To continue: tqc resume group\n")
    assert process.returncode == 130 and list(tmp_path.glob("group/seed-4/checkpoints/*.pt"))
    assert resume_sweep("group", batch_agents=batch_agents)
    config = make_tiny_config(frames=3000, eval_every=300, num_quantiles=25, threads=1, out="uninterrupted")
    train_sweep(config, seeds=[4, 5, 6], batch_agents=batch_agents)
    assert read_metrics("group/seed-4") == read_metrics("uninterrupted/seed-4")
    assert len({read_metrics(f"group/seed-{seed}")[-1]["eval_return"] for seed in (4, 5, 6)}) == 3

"""The rule for run directories: validate before any write, and never replace later results with earlier ones."""

import errno
import json
import os
import random
import resource
import shutil
import zipfile
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_identical, make_tiny_config, read_metrics, run_training

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.persistence import checkpoints
from tqc_torchrl.persistence.checkpoints import load_checkpoint, save_checkpoint, validate_checkpoint_state


def snapshot_files(directory="."):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(directory).rglob("*")
    }


def train_with_action(frames, action, **settings):
    """Train, and call `action(trainer)` after the iteration that ends at `frames`."""
    trainer = make_trainer(make_tiny_config(**settings))
    trainer.register_op("post_steps", lambda: trainer.collected_frames == frames and action(trainer))
    trainer.train()


def copy_run(trainer):
    """Copy what a kill at this moment would leave."""
    shutil.copytree(trainer.run.root, "killed")


@pytest.mark.parametrize("origin", ["finished", "stopped", "format-1", "format-2-stopped"])
def test_run_without_its_checkpoints_is_refused_and_unchanged(tmp_path, origin):
    if origin.startswith("format"):
        shutil.copytree(ROOT / "tests/fixtures" / origin.removesuffix("-stopped") / "run", "run")
        if origin.endswith("stopped"):
            config_file = tmp_path / "run/config.toml"
            config_file.write_text(config_file.read_text().replace("\nframes = 250", "\nframes = 900"))
    else:
        train_with_action(150, lambda trainer: origin == "stopped" and trainer.request_stop())
    shutil.rmtree("run/checkpoints")
    before = snapshot_files()
    with pytest.raises(InputError, match="no checkpoint left"):
        resume_trainer("run", frames=1_000)
    assert snapshot_files() == before


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_results_after_the_checkpoint_are_backed_up(tmp_path, has_checkpoint):
    trainer = make_trainer(make_tiny_config(eval_every=100))
    actions = {50: lambda trainer: has_checkpoint and trainer.save_checkpoint(), 250: copy_run}
    trainer.register_op("post_steps", lambda: actions.get(trainer.collected_frames, id)(trainer))
    trainer.train()
    expected = {
        f"{name}-200.{suffix}": Path(f"killed/{name}.{suffix}").read_bytes()
        for name, suffix in (("policy", "npz"), ("metrics", "csv"))
    }
    resumed = resume_trainer("killed")
    assert resumed.collected_frames == 50 * has_checkpoint
    resumed.train()
    assert {path.name: path.read_bytes() for path in tmp_path.glob("killed/superseded/*")} == expected
    assert read_metrics("killed") == read_metrics("run")
    resume_trainer("run", frames=350).train()
    assert not (tmp_path / "run/superseded").exists()


def test_refused_resume_changes_no_file(tmp_path):
    run_training(checkpoint_minutes=0)
    os.remove("run/.lock")
    os.truncate(max(tmp_path.glob("run/checkpoints/*")), 100)
    (tmp_path / "run/policy.npz.partial").touch()
    before = snapshot_files()
    with pytest.raises(InputError, match="at frame 250 already"):
        resume_trainer("run", frames=100)
    assert snapshot_files() == before


def replace_run():
    shutil.rmtree("run")
    run_training(seed=1, frames=50)


def rename_and_replace_run():
    os.makedirs("archive")
    os.rename("run", "archive/renamed")
    run_training(seed=1, frames=50)


def clear_run():
    for path in Path("run").glob("[!.]*"):
        path.unlink()


@pytest.mark.parametrize(
    ("disturb", "destination"),
    [
        (lambda: shutil.rmtree("run"), "run-recovered"),
        (clear_run, "run-recovered"),
        (replace_run, "run-recovered"),
        (lambda: os.rename("run", "renamed"), "renamed"),
        (rename_and_replace_run, "archive/renamed"),
    ],
)
def test_run_that_loses_its_directory_stops_and_saves_elsewhere(disturb, destination):
    before = {}
    with pytest.raises(TrainingError, match=f"during training.*{destination}"):
        train_with_action(150, lambda _: (disturb(), before.update(snapshot_files("run"))), eval_every=100)
    assert snapshot_files("run") == before
    assert load_policy(destination).metadata["frames"] == 150 and read_metrics(destination)[0]["frames"] == "100"
    resumed = resume_trainer(destination)
    assert resumed.collected_frames == 150 and resumed.config.seed == 0
    assert resumed.train()["frames"] == 300


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ((torch, "load"), MemoryError(), "out of memory"),
        ((torch, "load"), RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)"), "Cannot allocate"),
        ((torch, "load"), RuntimeError("PytorchStreamReader failed reading: allocation failed"), "allocation failed"),
        ((zipfile.ZipFile, "testzip"), MemoryError(), "out of memory"),
        ((zipfile, "_EndRecData"), OSError(errno.EIO, "Input/output error"), "Input/output error"),
        ((zipfile, "ZipFile"), PermissionError(errno.EACCES, "Permission denied"), "Permission denied"),
    ],
)
def test_transient_error_is_not_reported_as_damage(tmp_path, monkeypatch, target, error, message):
    def raise_error(*_, **__):
        raise error

    save_checkpoint(tmp_path, 1, {})
    monkeypatch.setattr(*target, raise_error)
    with pytest.raises(InputError, match=f"Cannot read .*{message}"):
        load_checkpoint(tmp_path)


def test_descriptor_limit_is_not_reported_as_damage(tmp_path):
    save_checkpoint(tmp_path, 1, {})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(InputError, match="Too many open files"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            load_checkpoint(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_any_corrupted_byte_is_detected_or_harmless(tmp_path):
    path = save_checkpoint(tmp_path, 1, {"weights": torch.randn(50), "frames": 1})
    expected, content = torch.load(path), path.read_bytes()
    generator, detected_count = random.Random(0), 0
    for position in generator.sample(range(len(content)), 400):
        corrupted = bytearray(content)
        corrupted[position] ^= 1 << generator.randrange(8)
        path.write_bytes(corrupted)
        try:
            assert_identical(load_checkpoint(tmp_path), expected)
        except InputError as error:
            assert "is damaged" in str(error), position
            detected_count += 1
    assert detected_count > 100


class FileCreator:
    def __reduce__(self):
        return open, ("created", "w")


@pytest.mark.parametrize("format_version", [1, 2, 3])
@pytest.mark.parametrize("value", [FileCreator(), np.array([FileCreator()])], ids=["object", "object array"])
def test_pickled_object_is_refused_without_being_run(tmp_path, format_version, value):
    torch.save({"format_version": format_version, "hooks": value}, tmp_path / "000000000001.pt")
    with pytest.raises(InputError, match="only tensors"):
        load_checkpoint(tmp_path)
    assert not (tmp_path / "created").exists()
    with pytest.raises(InputError, match=r"state\['hooks'\]\[1\], of type"):
        validate_checkpoint_state({"hooks": [0, value]})
    with pytest.raises(TrainingError, match="Cannot checkpoint"):
        checkpoints.save_checkpoint(tmp_path, 2, {"hooks": value})


def test_numpy_data_and_standard_containers_round_trip(tmp_path):
    state = {
        "arrays": [np.arange(3, dtype=dtype) for dtype in ("f2", "f4", "f8", "u1", "i8")] + [np.array(["a", "bc"])],
        "scalars": (np.float32(1.5), np.int64(2), np.bool_(True), b"", b"\xff", 2**100, range(3), 1j),
        "nested": OrderedDict(recent=deque([(1, deque([2])), 3], maxlen=5), sets=[{1}, frozenset({2})]),
        "by_key": defaultdict(list, {("a", 1): [deque()]}),
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    with torch.serialization.safe_globals([np.ndarray]):
        allowed = set(torch.serialization.get_safe_globals())
        save_checkpoint(tmp_path, 1, state)
        assert repr(load_checkpoint(tmp_path)) == repr({"format_version": 3} | state)
        assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize(
    "manifest",
    ["", "[]", "[" * 5_000, '{"format_version": "3"}', '{"format_version": 3, "custom_components": 1}'],
    ids=range(5),
)
def test_damaged_manifest_is_refused(tmp_path, manifest):
    shutil.copytree(ROOT / "tests/fixtures/format-2/run", "run")
    (tmp_path / "run/run.json").write_text(manifest)
    with pytest.raises(InputError, match="is damaged"):
        resume_trainer("run")


def test_custom_components_of_older_format_are_required(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2/run", "run")
    (tmp_path / "run/run.json").write_text(json.dumps({"format_version": 2, "own_parts": ["critic"]}))
    with pytest.raises(InputError, match=r"critic=\.\.\."):
        resume_trainer("run")

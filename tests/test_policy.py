import io
import json
import os
import zipfile
from pathlib import Path

import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, read_metrics, run_cli, run_training
from tensordict import TensorDict

from tqc_torchrl import load_policy, make_env
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.analysis.video import select_tracking_camera
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError


def test_saved_policy_includes_normalization_and_bounds():
    trainer = run_training(env="Humanoid-v5", average_policy=False)
    observations = trainer.replay_buffer[:20]["observation"]
    expected = trainer.loss_module.actor_network.act([observations]).detach()
    policy = load_policy("run/policy.npz")
    np.testing.assert_allclose(policy.act(observations.double().numpy()), expected, atol=1e-6)
    np.testing.assert_allclose(policy.act(observations[3].tolist()), expected[3], atol=1e-6)
    assert torch.equal(policy(TensorDict(observation=observations, batch_size=20))["action"], expected)
    assert policy.actor.encoder.field_encoders[0].count == 300 and expected.abs().max() <= 0.4
    assert not np.allclose(policy.act(observations, deterministic=False), expected, atol=1e-3)


def test_gymnasium_loop_reproduces_logged_return():
    from tqc_torchrl.runtime import derive_seed

    run_training()
    policy, env, total, truncated = load_policy("run"), gymnasium.make("Pendulum-v1"), 0.0, False
    observation, _ = env.reset(seed=derive_seed(0, "evaluation"))
    while not truncated:
        observation, reward, _, truncated, _ = env.step(policy.act(observation))
        total += reward
    assert total == pytest.approx(float(read_metrics("run")[-1]["eval_return"]), rel=1e-4)
    assert make_env("Pendulum-v1").rollout(5, policy)["action"].shape == (5, 1)


def test_best_policy_is_from_best_evaluation():
    run_training(eval_every=50, learning_rate=0.1, frames=500)
    rows = read_metrics("run")
    best = max(rows, key=lambda row: float(row["eval_return"]))
    assert best is not rows[-1] and load_policy("run", best=True).metadata["frames"] == int(best["frames"])


def test_loading_executes_no_code_from_the_file(tmp_path):
    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    run_training()
    with zipfile.ZipFile("run/policy.npz") as archive:
        assert all(np.load(io.BytesIO(archive.read(name))).dtype != object for name in archive.namelist())
    (tmp_path / "run/config.toml").write_text('env = "no_such_module:Env-v0"')
    state = torch.get_rng_state()
    load_policy("run")
    assert torch.equal(state, torch.get_rng_state())
    np.savez(
        "pickled.npz", header=json.dumps({"format_version": 1}), **{"weights/x": np.array([CreatesFileWhenUnpickled()])}
    )
    with pytest.raises(InputError, match="not a policy"):
        load_policy("pickled.npz")
    assert not (tmp_path / "marker").exists()


def test_invalid_files_and_observations_are_rejected(tmp_path):
    run_training()
    policy, content = load_policy("run"), (tmp_path / "run/policy.npz").read_bytes()
    for observation, message in [
        (np.zeros(4), "shape"),
        ((np.zeros(3), {}), "alone"),
        ([0, np.nan, 0], "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(observation)
    for damaged in (content[:-200], content[:600] + b"x" + content[601:], b""):
        (tmp_path / "damaged.npz").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_policy("damaged.npz")
    with pytest.raises(InputError, match="no policy at"):
        load_policy("nowhere")


def test_onnx_actions_match_for_any_batch_size(tmp_path):
    run_training(env="Hopper-v5", normalize_observations=True)
    main(["export", "run", "policy.onnx"])
    session = onnxruntime.InferenceSession("policy.onnx")
    for count in (1, 2, 300):
        observations = np.random.default_rng(0).normal(size=(count, 11)).astype(np.float32)
        actions = session.run(None, {"observation": observations})[0]
        np.testing.assert_allclose(actions, load_policy("run").act(observations), atol=1e-5, rtol=0)
    assert str(ROOT).encode() not in (tmp_path / "policy.onnx").read_bytes()


def test_eval_reports_an_interval_and_success(capsys):
    run_training(env="GuessFromNestedKey-v0")
    main(["eval", "run", "--episodes", "30"])
    episodes = evaluate_run("run", 30)
    output = capsys.readouterr().out
    assert f"Mean return {episodes.returns.mean():.1f} (95% interval" in output
    assert f"Success rate {(episodes.returns > -0.3).mean():.0%}" in output


@pytest.mark.parametrize(
    ("env", "frame_count", "frame_rate"),
    [("Hopper-v5", 2, 125 / 4), pytest.param("Pendulum-v1", 8, 30, marks=pytest.mark.slow)],
)
def test_video_is_recorded_without_display(monkeypatch, env, frame_count, frame_rate):
    for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    run_training(env=env, max_episode_steps=8)
    result = run_cli("eval", "run", "--episodes", 2, "--video", "out.mp4")
    if "OSMesa" in result.stderr and not os.environ.get("CI"):
        pytest.skip("this machine has no library for rendering off screen")
    assert result.returncode == 0, result.stderr
    with imageio.get_reader("out.mp4") as reader:
        frames = list(reader.iter_data())
        assert reader.get_meta_data()["fps"] == frame_rate
    assert len(frames) == frame_count and frames[0].std() > 5 and (frames[0] != frames[-1]).any()


def test_video_does_not_change_image_observations(monkeypatch):
    def render_mock(env):  # Replaces OpenGL; the image depends on the camera and the lights.
        intensity = 100 + 50 * env.mujoco_renderer.camera_id + 90 * int(env.model.light_castshadow.any())
        return np.full((16, 16, 3), intensity, np.uint8)

    def create_env():
        env = gymnasium.make("Hopper-v5", render_mode="rgb_array")
        env.unwrapped.mujoco_renderer.camera_id = -1
        return gymnasium.wrappers.AddRenderObservation(env)

    monkeypatch.setattr(type(gymnasium.make("Hopper-v5").unwrapped), "render", render_mock)
    run_training(dict(env=create_env), preset="small", max_episode_steps=8)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert (
        evaluate_run("run", 1, env=create_env, video="out.mp4").returns
        == evaluate_run("run", 1, env=create_env).returns
    )


def test_failed_video_leaves_existing_file_unchanged():
    class FailingRenderer(gymnasium.Wrapper):
        render_mode, frame_count = "rgb_array", 0

        def render(self):
            self.frame_count += 1
            assert self.frame_count < 5, "the display is gone"
            return np.zeros((16, 16, 3), np.uint8)

    run_training()
    Path("out.mp4").write_bytes(b"old")
    with pytest.raises(InputError, match="the display is gone"):
        evaluate_run("run", 1, env=FailingRenderer(gymnasium.make("Pendulum-v1")), video="out.mp4")
    assert {path.name: path.read_bytes() for path in Path().glob("*.*")} == {"out.mp4": b"old"}


def test_tracking_camera_is_selected():
    env = gymnasium.make("Hopper-v5")
    select_tracking_camera(env)
    assert env.unwrapped.mujoco_renderer.camera_id == env.unwrapped.model.camera("track").id

import copy
import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from exact_task import GAMMA, Drift, OpaqueDrift, make_exact_loss
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation
from helpers import assert_identical, make_stock_actor, make_stock_critic, run_training
from toy_envs import AnySpaces, make_box

from tqc_torchrl import RewardScale, TQCLoss, audit, audit_run, make_env
from tqc_torchrl.analysis.audit.findings import describe_report
from tqc_torchrl.analysis.audit.lag import TrainingHistory, measure_lag
from tqc_torchrl.analysis.audit.output import write_report
from tqc_torchrl.analysis.audit.plots import draw_figure
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.analysis.plots import create_figure
from tqc_torchrl.cli import main
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.snapshot_group import SnapshotEnvGroup
from tqc_torchrl.envs.snapshots import restore_snapshot, take_snapshot
from tqc_torchrl.errors import InputError, TrainingError

audit = partial(audit, quiet=True)


def assert_bias(report, expected, tolerance):
    low, high = report["bias_interval"]
    assert expected - tolerance < low < expected < high < expected + tolerance


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def join_findings(report):
    return " ".join(report["findings"])


@pytest.fixture(scope="module")
def exact_report():
    return audit(make_exact_loss(), "Drift-v0")


def test_exact_critic_is_unbiased_when_episodes_are_shorter_than_horizon(exact_report):
    assert_bias(exact_report, 0, tolerance=0.3)
    assert exact_report["method"] == "restored states"
    assert exact_report["share_from_critic"] <= 0.01
    assert "Keep d at 2" in join_findings(exact_report)


def test_truncated_bias_excludes_the_dropped_atoms(exact_report):
    atoms = np.sort(exact_report["distribution"]["examples"][0]["atoms"], axis=None)
    assert exact_report["truncated_bias"] - exact_report["bias"] == pytest.approx(
        atoms[:-4].mean() - atoms.mean(), abs=1e-4
    )


def test_exact_critic_has_correct_calibration_ranking_and_slopes(exact_report):
    distribution = exact_report["distribution"]
    assert [share["value"] for share in distribution["share_below"]] == pytest.approx(distribution["levels"], abs=0.07)
    assert distribution["measured_std"]["value"] == pytest.approx(distribution["predicted_std"]["value"], rel=0.15)
    assert exact_report["ranking"]["correlation"]["value"] == pytest.approx(1)
    assert exact_report["sweeps"]["right_slopes"] == exact_report["sweeps"]["segments"]
    assert exact_report["ensemble"]["crossing"]["value"] == 0


@pytest.mark.parametrize(("shift", "advice"), [(5.0, "Drop more atoms"), (-5.0, "Drop fewer atoms")])
def test_bias_equals_injected_shift(shift, advice):
    report = audit(make_exact_loss(shift), "Drift-v0")
    assert_bias(report, shift, tolerance=0.3)
    assert advice in join_findings(report) and "too little training history" in join_findings(report)


@pytest.mark.parametrize(
    ("bias", "return_sign", "update_count", "final_return", "is_pretrained", "expected"),
    [
        (-5, 1, 500, 100, False, "still catching up: its values start at 0"),
        (5, -1, 500, 100, False, "still catching up: its values start at 0"),
        (5, 1, 500, 100, False, "is biased"),
        (-5, 1, 500, 100, True, "is biased"),
        (-5, 1, 8_000, 200, False, "still catching up: the training return rose"),
        (-5, 1, 8_000, 103, False, "is biased"),
        (-5, 1, 8_000, 50, False, "is biased"),
        (5, 1, 8_000, 200, False, "is biased"),
        (5, -1, 8_000, 100, False, "is biased"),
    ],
)
def test_advice_distinguishes_lag_from_bias(
    exact_report, bias, return_sign, update_count, final_return, is_pretrained, expected
):
    returns = np.linspace(100, final_return, 20) + np.random.default_rng(0).normal(size=20)
    history = TrainingHistory(update_count, 0.01, is_pretrained, np.linspace(0.75, 1, 20) * update_count, returns)
    report = exact_report | {"bias": bias, "bias_interval": [bias - 1, bias + 1]}
    report["returns"] = return_sign * np.abs(report["returns"])
    report["lag"] = measure_lag(history, report, n_step=1)
    assert report["lag"]["time_constant"] == pytest.approx(1 / (0.01 * (1 - GAMMA)))
    advice = describe_report(report)[1]
    assert expected in advice and ("Keep d" in advice) == ("catching up" in expected)


@pytest.mark.parametrize(("bias", "expected"), [(-20, "is deliberate"), (-40, "Drop fewer"), (20, "Drop more")])
def test_bias_near_the_tuned_target_is_reported_as_deliberate(exact_report, bias, expected):
    report = exact_report | {"bias": bias, "bias_interval": [bias - 1, bias + 1], "mean_absolute_return": 100}
    assert expected in describe_report(report | {"target_bias": -0.15})[1]


@pytest.mark.parametrize("name", ["bias", "distribution", "ranking", "sweeps"])
def test_figure_names_its_env_and_run_and_labels_its_axes(exact_report, name):
    with create_figure((1, 1)) as figure:
        draw_figure(figure, exact_report | {"run": "grid/$a$", "frames": 1_000}, name)
    assert "Drift-v0, run grid/$a$ at 1,000 frames" in figure.get_suptitle()
    assert all(axes.get_xlabel() and axes.get_legend() is None for axes in figure.axes)
    assert all(axes.get_ylabel() for axes in figure.axes if axes.get_subplotspec().is_first_col())


@pytest.mark.parametrize("shift", [0.0, 5.0])
@pytest.mark.parametrize(
    ("env", "critic_kwargs", "method"),
    [
        (partial(Drift, hazard=0.1), dict(hazard=0.1), "restored states"),
        (partial(Drift, limit=12), {}, "restored states"),
        pytest.param(Drift(limit=30), {}, "restored states", marks=pytest.mark.slow),
        (partial(OpaqueDrift, limit=30), {}, "whole episodes"),
        (partial(make_env, "Drift-v0"), {}, "whole episodes"),
    ],
    ids=["terminations", "internal time limit", "env instance", "hidden RNG", "TorchRL env"],
)
def test_bias_is_correct_for_each_episode_ending(env, critic_kwargs, method, shift):
    report = audit(make_exact_loss(shift, **critic_kwargs), env, effort=0.5 if isinstance(env, Drift) else 2)
    # Ten 95% intervals would not all hold, so this allows three standard errors.
    assert abs(report["bias"] - shift) < 0.75 * np.ptp(report["bias_interval"]) < 1.5
    assert report["method"] == method
    assert report["effective_horizon"] == pytest.approx(1 / (1 - GAMMA * (1 - critic_kwargs.get("hazard", 0))), rel=0.1)
    assert ("Omitted: " in join_findings(report)) == (method == "whole episodes")


def test_env_that_allows_one_instance_is_audited_by_whole_episodes():
    class ExclusiveDrift(Drift):
        is_open = False

        def __init__(self):
            assert not ExclusiveDrift.is_open, "the device is busy"
            ExclusiveDrift.is_open = True
            super().__init__(limit=12)

        def close(self):
            ExclusiveDrift.is_open = False

    assert audit(make_exact_loss(), ExclusiveDrift, effort=0.25)["method"] == "whole episodes"
    assert not ExclusiveDrift.is_open


def test_short_episodes_are_not_oversampled(monkeypatch):
    monkeypatch.setattr("tqc_torchrl.analysis.audit.run._STATES_PER_EPISODE_WITHOUT_SNAPSHOTS", 4)
    report = audit(make_exact_loss(hazard=0.15), partial(OpaqueDrift, hazard=0.15), effort=30)
    assert abs(report["bias"]) < 0.75 * np.ptp(report["bias_interval"]) < 0.6


def test_n_step_critics_count_the_entropy_of_every_nth_step():
    assert_bias(audit(make_exact_loss(n_step=3), "Drift-v0", n_step=3), 0, tolerance=0.3)
    assert audit(make_exact_loss(n_step=3), "Drift-v0")["bias_interval"][1] < 0


def test_bias_is_reported_in_env_reward_units():
    loss = make_exact_loss(5.0)
    loss.reward_scale = RewardScale()
    loss.reward_scale.value.fill_(100)
    assert_bias(audit(loss, partial(gymnasium.make, "Drift-v0", scale=100)), 500, tolerance=30)


def test_injected_wrong_slope_is_found_in_its_dimension():
    report = audit(make_exact_loss(slope=3.0), "Drift-v0")
    assert report["sweeps"]["wrong_dimensions"] == [1]
    assert report["ranking"]["correlation"]["interval"][1] < 0.5
    assert "Wrong slope" in join_findings(report)


def test_identical_and_anticorrelated_critics_are_distinguished(exact_report):
    assert exact_report["ensemble"]["identical"]
    assert "identical" in join_findings(exact_report)
    ensemble = audit(make_exact_loss(amplitudes=(3.0, 1.0, -3.0, -1.0)), "Drift-v0")["ensemble"]
    assert not ensemble["identical"]
    assert ensemble["effective_critics"]["value"] > 3


def test_crossing_atoms_are_counted():
    loss = make_exact_loss()
    loss.qvalue_network.module.std *= -1
    assert audit(loss, "Drift-v0", effort=0.25)["ensemble"]["crossing"]["value"] == 1


def test_audit_is_deterministic_and_leaves_loss_and_rng_unchanged():
    loss = TQCLoss(make_stock_actor(), make_stock_critic(), num_qvalue_nets=2).make_value_estimator(gamma=0.5)
    env = partial(AnySpaces, make_box(-1, 1, 4), make_box(-1, 1, 2))
    before = {name: torch.as_tensor(value).clone() for name, value in loss.named_parameters()}, torch.get_rng_state()
    assert np.isfinite(audit(loss, env, effort=0.25)["bias"])
    assert_identical(before, (dict(loss.named_parameters()), torch.get_rng_state()))
    assert loss.training
    assert audit(make_exact_loss(), "Drift-v0", effort=0.25) == audit(make_exact_loss(), "Drift-v0", effort=0.25)


def list_estimates(value, name=""):
    if isinstance(value, dict) and "interval" in value:
        yield name, value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from list_estimates(child, key)


@pytest.mark.parametrize("seed", range(3))
def test_intervals_stay_within_valid_ranges(seed):
    report = audit(make_exact_loss(slope=seed, amplitudes=(0.3, -0.1)), "Drift-v0", effort=0.25, seed=seed)
    bounds = dict(correlation=(-1, 1), repeatability=(-1, 1), effective_critics=(1, 2))
    bounds |= dict.fromkeys(["predicted_std", "measured_std"], (0, np.inf))
    for name, estimate in list_estimates(report):
        minimum, maximum = bounds.get(name, (0, 1))
        assert minimum <= estimate["interval"][0] <= estimate["value"] <= estimate["interval"][1] <= maximum, name


def test_wide_intervals_are_reported_as_inconclusive(exact_report):
    report = copy.deepcopy(exact_report) | {"bias_interval": [-10, 10]}
    report["ranking"]["correlation"] = {"value": 0.1, "interval": [-0.86, 1]}
    report["sweeps"]["right_slopes"] = 0
    report["distribution"]["share_in_central_80"]["interval"] = [0, 1]
    report["ensemble"] |= {"identical": False, "error_correlation": {"value": 0.5, "interval": [0, 1]}}
    text = " ".join(describe_report(report))
    assert text.count("inconclusive") == 5 and "Keep d" not in text and "chance" not in text
    report["ranking"]["correlation"]["interval"] = [-0.1, 0.2]
    assert "no better than chance" in " ".join(describe_report(report))


def test_failed_audit_leaves_earlier_output_unchanged(exact_report, monkeypatch):
    with pytest.raises(InputError, match="do not fit"):
        audit(make_exact_loss(), "Hopper-v5", out="audit")
    assert not Path("audit").exists()
    figures = {"bias.png": b"old", "sweeps.png": b"old"}
    monkeypatch.setattr("tqc_torchrl.analysis.audit.output.render_figures", lambda report: figures)
    write_report(exact_report | {"bias_interval": [-np.inf, np.inf]}, Path("audit"))
    before = read_files("audit")
    assert json.loads(before[Path("audit/report.json")])["bias_interval"] == [None, None]
    figures["bias.png"] = b"new"
    Path("audit/sweeps.png.partial").mkdir()  # Makes the last write fail.
    with pytest.raises(TrainingError, match="Cannot write"):
        write_report(exact_report, Path("audit"))
    assert read_files("audit") == before
    with pytest.raises(InputError, match="not a writable directory"):
        audit(make_exact_loss(), "Drift-v0", out="audit/report.json/nested")


def test_reading_a_run_changes_none_of_its_files():
    run_training(gamma=0.3)
    Path("run/checkpoints/000000000999.pt").write_bytes(b"damaged")
    before = read_files("run")
    audit_run("run", effort=0.25, quiet=True), evaluate_run("run", 1)
    assert {path: content for path, content in read_files("run").items() if path.parent.name != "audit"} == before


@pytest.mark.parametrize(
    "name", ["Hopper-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5", "Pendulum-v1", "gymnasium_robotics:PointMaze_UMaze-v3"]
)
def test_restored_env_reproduces_its_steps(name):
    def create_env():
        env = gymnasium.make(name, max_episode_steps=9)
        return env if "Maze" in name else FrameStackObservation(NormalizeObservation(env), 2)

    first, second = create_env(), create_env()
    first.reset(seed=3), second.reset(seed=4), first.action_space.seed(0)
    actions = [first.action_space.sample() / 4 for _ in range(9)]
    for action in actions[:4]:
        first.step(action)
    restore_snapshot(second, take_snapshot(first, 3))
    for action in actions[4:]:
        assert data_equivalence(first.step(action), second.step(action), exact=True)


def test_randomized_masses_are_restored():
    class RandomizeMasses(gymnasium.Wrapper):
        def reset(self, **options):
            result = super().reset(**options)
            self.unwrapped.model.body_mass[1:] = self.np_random.uniform(1, 5, 4)
            return result

    assert SnapshotEnvGroup(
        EnvFactory(lambda: RandomizeMasses(gymnasium.make("Hopper-v5"))), 2
    ).verify_snapshot_restore()


@pytest.mark.parametrize(
    "preset", ["fast", *(pytest.param(name, marks=pytest.mark.slow) for name in ("small", "paper"))]
)
def test_audit_run_matches_audit_for_each_preset(preset):
    trainer = run_training(preset=preset, gamma=0.6, frame_stack=2, auto_drop=True, frames=1_300)
    report = audit_run("run", effort=0.25, quiet=True)
    assert report == json.loads(Path("run/audit/report.json").read_text())
    assert (report["run"], report["frames"], report["lag"]["updates"]) == ("run", 1_300, trainer.learner.updates)
    assert report["drop_per_critic"] == trainer.stepper.loss.top_quantiles_to_drop_per_net != 2
    env = lambda: FrameStackObservation(gymnasium.make("Pendulum-v1"), 2)  # noqa: E731
    assert report["bias"] == audit(trainer.stepper.loss, env, n_step=trainer.config.n_step, effort=0.25)["bias"]


def test_command_writes_figures_and_prints_findings(capsys):
    run_training(env="toy_envs:GuessFromImage-v0", frames=120)
    main(["audit", "run", "--effort", "0.25"])
    assert "measured soft return" in capsys.readouterr().out
    signatures = {path.stem: path.read_bytes()[:4] for path in Path("run/audit").glob("*.png")}
    assert signatures == dict.fromkeys(["bias", "distribution", "ranking", "sweeps"], b"\x89PNG")


def test_invalid_arguments_are_rejected():
    run_training(dict(env=Drift))
    with pytest.raises(InputError, match=r"audit_run\(run, env=...\)"):
        audit_run("run")
    with pytest.raises(InputError, match="effort must be"):
        audit_run("run", env=Drift, effort=0)
    with pytest.raises(InputError, match="do not fit"):
        audit(make_exact_loss(), "Hopper-v5")
    with pytest.raises(InputError, match="no finite value"):
        audit(make_exact_loss().make_value_estimator(gamma=1.0), partial(Drift, limit=5), effort=0.25)

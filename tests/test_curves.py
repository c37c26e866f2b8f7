"""`tqc plot`, the metrics.csv reader and confidence intervals."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from saved_curves import write_run

from tqc_torchrl.analysis.curves import read_experiments
from tqc_torchrl.analysis.metrics_csv import read_curve
from tqc_torchrl.analysis.plots import create_figure, draw_experiments, plot_runs, write_figure
from tqc_torchrl.analysis.statistics import compute_mean_interval, estimate_mean, estimate_statistic
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError

METRICS = "frames,seconds,eval_return,alpha\n500,0.5,,0.25\n1000,1.234,-1343.75,0.5\n2000,2.5,12,\n"
SEMICOLON_METRICS = METRICS.replace(",", ";").replace(".", ",")


def read_text_as_curve(text, encoding="utf-8"):
    Path("metrics.csv").write_bytes(text.encode(encoding))
    return {name: values.tolist() for name, values in read_curve(Path("metrics.csv")).items()}


def test_plot_groups_runs_by_their_settings(capsys):
    for seed, final_return in enumerate((10, 20, 70)):
        write_run(f"run{seed}", [-50, final_return], seed=seed, n_step=1 + seed // 2)
    main(["plot", "run0", "run1", "run2", "run0", "--out", "curves.png"])
    _, first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.split()[1:8] == ["fast,", "n_step=1", "2", "200", "15.00", "[-48.53,", "78.53]"]
    assert second.split()[2:7] == ["n_step=2", "1", "200", "70.00", "n/a"]
    colors = {tuple(pixel) for pixel in np.asarray(Image.open("curves.png").convert("RGB")).reshape(-1, 3)}
    assert {(31, 119, 180), (255, 127, 14)} <= colors


@pytest.mark.parametrize(("task_count", "setting_count"), [(1, 14), (4, 2)])
def test_each_task_has_a_panel_and_the_legend_covers_none(task_count, setting_count):
    for task, setting in np.ndindex(task_count, setting_count):
        write_run(f"runs/{task}-{setting}", env=f"Task{task}-v0", n_step=1 + setting)
    labels = [rf"_$\bad{{$ {index} " + "long " * 20 * (index == 0) for index in range(setting_count)]
    with create_figure((1, 1)) as figure:
        draw_experiments(figure, read_experiments("runs", "alpha", labels), "seconds")
        figure.draw_without_rendering()
        (legend,) = figure.legends
        bounds = legend.get_window_extent()
        assert figure.bbox.contains(*bounds.min) and figure.bbox.contains(*bounds.max)
        assert not any(bounds.overlaps(axes.get_tightbbox()) for axes in figure.axes)
    assert [text.get_text()[:8] for text in legend.get_texts()] == [r"_$\bad{$"] * setting_count
    assert len({(line.get_color(), line.get_linestyle()) for line in legend.get_lines()}) == setting_count
    assert [axes.get_title("left") for axes in figure.axes] == [f"Task{task}-v0" for task in range(task_count)]
    assert all(axes.get_ylabel() == "alpha" and axes.bbox.height > 2 * figure.dpi for axes in figure.axes)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 1], [2, 0.5]]


def test_mean_curve_is_not_extrapolated():
    write_run("runs/a", [0, 10, 20, 30]), write_run("runs/b", ["", 30, 40], seed=1)
    write_run("runs/c", ["", "", "", 99], seed=2)
    points, values = read_experiments("runs")[0].interpolate_metric("frames")
    assert (points.tolist(), values.tolist()) == ([200, 300], [[10, 20], [30, 40]])


def test_failed_plot_leaves_existing_files_unchanged():
    write_run("run")
    for name in ("old.png", "old.xyz"):
        Path(name).write_bytes(b"old")
    for name in ("old.xyz", "missing/new.png", "run"):
        with pytest.raises(InputError, match=name):
            plot_runs(["run"], name)
    with pytest.raises(ValueError, match="too large"), write_figure("old.png", (1e6, 1e6)):
        pass
    assert {path.name: path.read_bytes() for path in Path().glob("*.*")} == {"old.png": b"old", "old.xyz": b"old"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (METRICS, "utf-8-sig"),
        (METRICS.replace("\n", "\r"), "utf-8"),
        (METRICS.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (METRICS.replace(",", ";"), "utf-8"),
        (SEMICOLON_METRICS, "utf-8"),
        ("sep=;\nLernkurve f\xfcr Hopper\n\n" + SEMICOLON_METRICS + ";;;\n", "cp1252"),
        (SEMICOLON_METRICS.replace("000", ".000").replace("1343", "1.343"), "utf-8"),
        (METRICS.replace("1000", '"1,000"').replace("-1343.75", '"\N{MINUS SIGN}1,343.75"'), "utf-8"),
        (METRICS.replace("frames,seconds,eval_return", ' Frames , SECONDS, "Eval Return"'), "utf-8"),
        (METRICS.replace(",,", ",NaN,").replace("2000", "2.0E+03").replace(",\n", "\n"), "utf-8"),
        ("eval_return,frames,seconds\n12,2000,2.5\n-1343.75,1000,1.234", "utf-8"),
        (METRICS + "3000,3.5,1", "utf-8"),
        (METRICS.replace("2000,", "frames,seconds,eval_return,alpha\n2000,"), "utf-8"),
    ],
)
def test_spreadsheet_formats_give_the_same_curve(text, encoding):
    expected = {"frames": [1000, 2000], "seconds": [1.234, 2.5], "eval_return": [-1343.75, 12]}
    assert read_text_as_curve(text, encoding) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frames;seconds;eval_return\n1000;2;1,234\n", "'1,234' in line 2, column eval_return is ambiguous"),
        ("frames;seconds;eval_return\n1000;2,5;1.234\n2000;3.5;1\n", "line 2.*ambiguous"),
        (METRICS.replace(".", ","), "line 2 has 6 cells"),
        (METRICS.replace("12", "1e999"), "line 4.*not a finite number"),
        (METRICS.replace("alpha", "Frames"), "frames occurs twice"),
        ("a,b\n1,2\n", "no header line"),
    ],
)
def test_ambiguous_or_invalid_metrics_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_text_as_curve(text)


@pytest.mark.parametrize("sample_count", [2, 3, 4, 5, 8, 40])
def test_mean_interval_has_nominal_coverage(sample_count):
    low, high = compute_mean_interval(np.random.default_rng(0).normal(size=(sample_count, 1000)))
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.975


def test_jackknife_interval_has_nominal_coverage_for_correlated_samples():
    rng, groups, coverage_count = np.random.default_rng(0), np.repeat(np.arange(10), 5), 0
    for _ in range(300):
        low, high = estimate_mean(rng.normal(size=10)[groups] + rng.normal(size=50) / 3, groups)["interval"]
        coverage_count += low < 0 < high
    assert 275 <= coverage_count <= 295


def test_bounded_interval_is_valid_and_has_positive_width():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.choice([-1, 0.9, 1], rng.integers(1, 8))
        estimate = estimate_mean(values, rng.integers(4, size=len(values)), (-1, 1))
        low, high = estimate["interval"]
        assert -1 <= low <= estimate["value"] <= high <= 1 and high - low > 1e-3


def test_interval_is_unbounded_without_a_standard_error():
    assert np.isinf(compute_mean_interval(np.ones(1))).all()
    assert estimate_mean(np.arange(5.0), np.zeros(5))["interval"] == [-np.inf, np.inf]
    weights = np.array([1.0, 0.0])
    assert np.isinf(estimate_statistic(lambda indices: 1 / weights[indices].sum(), np.arange(2))["interval"]).all()

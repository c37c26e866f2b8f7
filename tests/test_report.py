"""`tqc report`: the search for runs, their grouping, the statistics and the table formats."""

import csv
import html
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, get_subprocess_environment
from markdown_it import MarkdownIt
from saved_curves import write_run
from scipy import stats

from tqc_torchrl import report_runs
from tqc_torchrl.analysis.statistics import compute_mean_interval, estimate_mean_and_iqm
from tqc_torchrl.analysis.tables import ALL_TASKS, escape_unprintable
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError

SPECIAL_LABELS = [
    r"=HYPERLINK(1) a|b <i>x</i> &amp; \input{x} $\bad{$ 50% #1 ~^",
    "[link](url) *a* _b_ `c` ~~d~~ http://x.org www.x.org -- ,, \N{GREEK SMALL LETTER LAMDA}",
    ' +1,"2"\n3\r\t\x1b[0m\udcff',
]


def get_row_keys(*directories, **options):
    return [(row.task, row.setting, len(row.values)) for row in report_runs(directories, **options).rows]


def get_settings(*directories, **options):
    return [(setting, run_count) for _, setting, run_count in get_row_keys(*directories, **options)]


def test_each_run_is_counted_once(caplog):
    for seed in range(3):
        write_run(f"runs/deep/er/seed-{seed}", [0, seed], seed=seed)
    write_run("runs/.trash/old", seed=7)
    shutil.copytree("runs/deep", "runs/backup")
    write_run("runs/earlier-backup", [0], seed=1)
    Path("runs/deep/loop").symlink_to("..")
    Path("runs/deep/er/seed-0/superseded").mkdir()
    Path("runs/deep/er/seed-0/superseded/metrics-900.csv").write_text("frames,seconds,eval_return\n900,1,99\n")
    Path("notes.txt").touch()
    (row,) = report_runs(["runs", "runs/deep/er/seed-1", Path("runs").absolute(), "notes.txt"]).rows
    assert (row.setting, row.frames, row.values) == ("fast", 200, [0, 1, 2])
    assert "Omitted (a copy of another run)" in caplog.text and "and 1 more" in caplog.text


def test_unstarted_and_unevaluated_members_of_a_group_are_reported(caplog):
    write_run("group", manifest={"seeds": [0, 1, 2]})
    write_run("group/seed-0"), write_run("group/seed-1", ["", ""], seed=1)
    Path("empty").mkdir()
    assert get_settings("group", "empty") == [("fast", 1)] and "Omitted (no run): empty." in caplog.text
    assert "group/seed-1" in caplog.text and "group/seed-2" in caplog.text


def test_runs_of_older_formats_are_read():
    report = report_runs([ROOT / "tests/fixtures" / name for name in ("format-1", "format-2")])
    assert [(row.setting, round(row.mean.value, 1)) for row in report.rows] == [("fast", -1182.2), ("small", -1343.7)]


def test_settings_without_effect_on_the_return_do_not_split_a_row():
    variants = [{}, dict(device="cuda", compile=True, threads=3), dict(eval_every=7, quiet=False, tensorboard=True)]
    variants += [dict(frames=900, schedule_frames=300), dict(collector="process", checkpoint_minutes=1)]
    for seed, settings in enumerate(variants):
        write_run(f"runs/{seed}", seed=seed, init_policy=f"earlier/seed-{seed}", **settings)
    write_run("runs/constant-a", schedule="constant", preset="small", frames=900)
    write_run("runs/constant-b", schedule="constant", preset="small", seed=1)
    assert get_settings("runs") == [("fast", 5), ("small", 2)]


def test_labels_name_the_differing_settings_in_numeric_order():
    for index, (n_step, hidden) in enumerate(itertools.product((10, 1, 3), ((8, 8), (16,)))):
        write_run(f"runs/{index}", n_step=n_step, critic_hidden=hidden)
    expected = [f"fast, critic_hidden={hidden}, n_step={n}" for hidden in ("[8,8]", "[16]") for n in (1, 3, 10)]
    assert get_settings("runs") == [(label, 1) for label in expected]


@pytest.mark.parametrize(
    ("drops", "expected"),
    [
        ([None], ["paper"]),
        ([None, 1], ["paper", "paper, drop_per_critic=1"]),
        ([2, 5], ["paper, drop_per_critic=2", "paper, drop_per_critic=5"]),
    ],
)
def test_settings_match_across_tasks_whose_presets_differ(drops, expected, caplog):
    for env, drop in itertools.product(("Hopper-v5", "Walker2d-v5"), drops):
        write_run(f"runs/{env}-{drop}", env=env, preset="paper", drop_per_critic=drop)
    assert [key[1:] for key in get_row_keys("runs") if key[0] == ALL_TASKS] == [(label, 2) for label in expected]
    assert caplog.text == ""


def test_setting_that_lacks_a_task_is_not_aggregated(caplog):
    write_run("runs/a", env="Ant-v5", n_step=1), write_run("runs/b", env="Ant-v5", n_step=3)
    write_run("runs/c", env="Hopper-v5", n_step=3, gamma=0.9)
    assert get_row_keys("runs")[2:] == [("Hopper-v5", "fast, n_step=3", 1), (ALL_TASKS, "fast, n_step=3", 2)]
    assert "n_step=1 has no row across tasks" in caplog.text and "tasks that differ in gamma" in caplog.text


def test_env_arguments_define_a_task():
    write_run("runs/a", env_kwargs={"g": 2.0, "m": 1}), write_run("runs/b", env_kwargs={"m": 1})
    assert [task for task, *_ in get_row_keys("runs")] == ["Pendulum-v1", "Pendulum-v1, g=2", ALL_TASKS]


def test_repeated_seeds_are_split_by_setting_then_directory_then_run():
    for (index, version), env, seed in itertools.product(enumerate(("new", "old")), ("A-v0", "B-v0"), (0, 1)):
        write_run(f"versions/{version}/{env}/{seed}", [0, index], env=env, seed=seed)
        write_run(f"devices/{version}{env}{seed}", [0, index], env=env, seed=seed, device=("cpu", "cuda")[index])
    assert get_settings("versions")[-2:] == [("fast, new", 4), ("fast, old", 4)]
    assert get_settings("devices")[-2:] == [("fast, device=cpu", 4), ("fast, device=cuda", 4)]
    write_run("retry/aborted", [5]), write_run("retry/seed0"), write_run("retry/seed1", seed=1)
    assert get_settings("retry") == [("fast", 2), ("fast, retry/aborted", 1)]


def test_runs_are_compared_at_a_frame_that_each_has_measured(caplog):
    write_run("runs/a", [0, 10, 20, 30]), write_run("runs/b", [0, 30], seed=1)
    write_run("runs/c", ["", "", "", 50], seed=2)
    assert [(row.frames, row.values) for row in report_runs(["runs/a", "runs/b"]).rows] == [(200, [10, 30])]
    assert "end early: runs/b. `tqc report --frames 400`" in caplog.text
    assert [report_runs("runs", frames=n).rows[0].values for n in (None, 150, 400)] == [[10, 30], [5, 15], [30, 50]]
    assert "at frame 200): runs/c" in caplog.text


def test_labels_apply_to_directories_or_settings():
    write_run("a/1", n_step=1), write_run("a/3", n_step=3), write_run("b", preset="small")
    write_run("c", seed=1, n_step=1)
    assert get_settings("a", labels=["one", "three"]) == [("one", 1), ("three", 1)]
    assert get_settings("b", "a", "c", labels=["Z", "A", "A"]) == [("Z", 1), ("A, n_step=1", 2), ("A, n_step=3", 1)]
    assert get_settings("a", "a/3", labels=["outer", "inner"]) == [("outer", 1), ("inner", 1)]


def test_rows_across_tasks_use_the_stated_ranges():
    for seed, value in enumerate((20, 60, 100)):
        write_run(f"runs/a{seed}", [0, value], env="A-v0", seed=seed)
    for seed, value in enumerate((-900, -500)):
        write_run(f"runs/b{seed}", [-1000, value], env="B-v0", seed=seed)
    report = report_runs("runs")
    assert report.score_ranges == {"A-v0": (0, 100), "B-v0": (-1000, -500)}
    assert report.rows[-1].values == pytest.approx([0.2, 0.6, 1, 0.2, 1])
    assert all("B-v0: -1000 to -500" in report.format_table(name) for name in ("table", "markdown", "latex"))
    main(["report", "runs", "--score-ranges", "A-v0=0,200", "B-v0=-1000,0", "--out", "table.csv"])
    first, _, last = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert (float(first["score_1"]), float(last["mean"])) == pytest.approx((200, (0.3 + 0.3) / 2))


@pytest.mark.parametrize("seed", range(12))
def test_point_estimates_match_scipy_and_ignore_sample_order(seed):
    rng = np.random.default_rng(seed)
    strata = rng.lognormal(size=(1 + seed % 3, 1 + seed))
    mean, iqm = estimate_mean_and_iqm(list(strata))
    assert (mean.value, iqm.value) == pytest.approx((strata.mean(), stats.trim_mean(strata.ravel(), 0.25)))
    assert (mean, iqm) == estimate_mean_and_iqm(list(rng.permuted(strata, axis=1)))
    assert mean.low < mean.value < mean.high and iqm.low < iqm.value < iqm.high


def test_tasks_have_equal_weight():
    few, many = np.array([0.0, 1.0]), np.arange(6.0)
    mean, iqm = estimate_mean_and_iqm([few, many])
    assert (mean.value, iqm.value) == pytest.approx((1.5, stats.trim_mean([*np.repeat(few, 3), *many], 0.25)))


def test_intervals_match_an_independent_stratified_bootstrap():
    rng = np.random.default_rng(1)
    residuals = rng.normal(size=8)  # Equal variances make the degrees of freedom 3 * 7.
    strata = residuals + np.array([[0], [1], [9]])
    resamples = np.concatenate([rng.choice(samples, (50_000, 8)) for samples in strata], axis=1)
    tail = stats.norm.cdf(stats.t.ppf(0.025, 21) * np.sqrt(8 / 7))
    replicates = resamples.mean(1), np.sort(resamples)[:, 6:-6].mean(1)
    for estimate, values in zip(estimate_mean_and_iqm(list(strata)), replicates, strict=True):
        expected = np.quantile(values, [tail, 1 - tail])
        assert estimate[1:] == pytest.approx(expected, abs=0.03 * np.ptp(expected))
    assert estimate_mean_and_iqm([residuals])[0][1:] == pytest.approx(compute_mean_interval(residuals), abs=0.06)


def test_intervals_of_few_runs_match_t_tests():
    first, second = np.array([1.0, 2, 7]), np.array([3.0, 3.5])
    for estimate in estimate_mean_and_iqm([first]):
        assert estimate[1:] == pytest.approx(stats.ttest_1samp(first, 0).confidence_interval())
    expected = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert estimate_mean_and_iqm([first, second])[0][1:] == pytest.approx(expected)
    assert estimate_mean_and_iqm([np.ones(5)])[0] == pytest.approx((1, 1, 1))


@pytest.mark.parametrize("label", SPECIAL_LABELS)
def test_labels_stay_text_in_every_format(label):
    write_run("run", env=label[:10])
    report, expected = report_runs("run", labels=[label]), escape_unprintable(label)
    assert expected in report.format_table("table").splitlines()[1]

    _, cells = csv.reader(io.StringIO(report.format_table("csv")))
    assert cells[1].removeprefix("'") == expected and cells[1].lstrip()[0] not in "=+-@"

    page = MarkdownIt().enable(["table", "strikethrough"]).render(report.format_table("markdown"))
    cells = re.findall(r"<td[^>]*>(.*)</td>", page)
    assert len(cells) == 8 and "<" not in cells[1] and html.unescape(cells[1]) == expected.strip()

    heading, line = report.format_table("latex").splitlines()[-4:-2]
    task = heading.removeprefix(r"\multicolumn{7}{@{}l}{\textbf{").removesuffix(r"}} \\")
    escapes = r"\\text[a-z]+\{\}|\\[&%$#_{}]|\\texttt\{\\char34\}|\$\\lambda\$|\{[\[*]?\}"
    cells = re.sub(escapes, "", f"{task} & {line}").split(" & ")
    assert len(cells) == 8 and not re.search(r"[^ -~]|[\\&%$#_{}~^<>|\[*]", cells[0] + cells[1])


def test_command_prints_only_the_table_and_imports_no_torch():
    write_run("runs/a", [0, -1234.56]), write_run("runs/b", [""], seed=1)
    program = "import sys\nfrom tqc_torchrl.cli import main\nmain(['report', 'runs', '--format', 'latex'])\n"
    program += "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, env=get_subprocess_environment(), check=True)
    assert r"fast & 1 & 200 & $-1{,}235$ & n/a & $-1{,}235$ & n/a \\" in result.stdout
    assert "runs/b" in result.stderr and "runs/b" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "at least one"),
        ("runs typo", "typo does not exist"),
        ("empty", "no run in empty"),
        ("runs --metric reward", "columns of metrics.csv are frames, seconds, eval_return"),
        ("runs --frames 1e3", "span frames 100 to 200"),
        ("runs --frames 0", "at least 1"),
        ("runs --labels a b c", "one entry per directory"),
        ("runs --score-ranges A-v0=1", "TASK=LOW,HIGH"),
        ("runs --score-ranges A-v0=0,1 A-v0=0,2", "twice"),
        ("runs --score-ranges A-v0=1,1", "two different finite numbers"),
        ("runs --score-ranges A-v0=0,1", "none for B-v0"),
        ("runs --score-ranges C-v0=0,1", "the tasks are A-v0; B-v0"),
        ("runs --out table.pdf", "must end in"),
        ("runs --out runs/a/metrics.csv", "belongs to a run"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message, capsys):
    write_run("runs/a", env="A-v0"), write_run("runs/b", env="B-v0"), Path("empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments.split()])
    assert message in capsys.readouterr().err


def test_damaged_run_is_refused_by_name():
    write_run("runs/a"), write_run("runs/b", seed=1)
    Path("runs/b/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="runs/b has format version 99"):
        report_runs("runs")


def test_baseline_is_named_by_its_algorithm_alone():
    write_run("runs/tqc"), write_run("runs/sac-0", manifest={"algorithm": "SAC"})
    write_run("runs/sac-1", manifest={"algorithm": "SAC"}, seed=1, n_step=3)
    assert get_settings("runs") == [("SAC", 2), ("fast", 1)]

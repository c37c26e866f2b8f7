"""The learning benchmark's report recovers known effects and ratios from synthetic curves."""

import csv
import importlib
import random
import re
import statistics
from pathlib import Path

import pytest


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "recipes" / "benchmarks")
    return importlib.import_module("learning_report")


def print_report(report, get_return):
    """Report the `screen` and `final` suites, with a constant curve of `get_return(run)` for each run."""
    with open("table.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(importlib.import_module("learning").COLUMNS)
        for run in report.SUITES["screen"] + report.SUITES["final"]:
            writer.writerow([*run, "50000 100000", f"{get_return(run)} {get_return(run)}", "", ""])
    report.main(Path("table.csv"))


def test_screen_separates_the_main_effect_of_every_factor_on_tasks_of_different_scale(report, capsys):
    percentages = {name: (index + 1) * (-1) ** index for index, name in enumerate(report.FACTORS)}
    settings = importlib.import_module("learning_suites").SETTINGS

    def get_return(run):
        signs = {
            name: 1 if settings[run.setting].get(name) == high else -1 for name, (_, high) in report.FACTORS.items()
        }
        score = 1 + sum(sign * percentages[name] / 200 for name, sign in signs.items())
        return score * (5_000 if run.env == "Humanoid-v5" else 1_000)

    print_report(report, get_return)
    output = capsys.readouterr().out
    for name, (low, high) in report.FACTORS.items():
        assert f"| {name} | {low} | {high} | {percentages[name]:+}% |" in output


def test_screen_estimates_the_standard_error_despite_one_large_effect(report, capsys):
    generator, estimates = random.Random(0), []
    for _ in range(100):
        returns = [100 + 30 * (2 * row[0] - 1) + generator.gauss(0, 20) for row in report.SCREENING_DESIGN]
        report._print_main_effects([{"returns": [value]} for value in returns])
        estimates.append(int(re.search(r"error of an effect: (\d+)%", capsys.readouterr().out)[1]))
    # An effect is the difference of two means of eight runs, so its standard error is half of a run's 20%.
    assert statistics.mean(estimates) == pytest.approx(10, abs=1)


def test_mean_ratio_to_xqc_weights_tasks_equally(report, capsys):
    ratios = {"Hopper": 0.5, "HalfCheetah": 1, "Walker2d": 1, "Ant": 2, "Humanoid": 3}
    returns = {f"{task}-v5": ratio * report.XQC_RETURNS[task] for task, ratio in ratios.items()}
    print_report(report, lambda run: returns[run.env])
    output = capsys.readouterr().out
    assert "Hopper-v5 0.50" in output and "Mean: 1.50 (1.50 to 1.50)" in output

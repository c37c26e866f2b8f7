"""Prints the learning benchmark's results as Markdown, one section per suite, and plots its curves."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tyro
from learning import BENCHMARK_DIRECTORY, read_table
from learning_suites import FACTORS, PEERS, SCREENING_DESIGN, SUITES, V5_ENVS, Run

from tqc_torchrl.analysis.plots import write_figure
from tqc_torchrl.analysis.statistics import compute_mean_interval, estimate_mean_and_iqm

Curve = dict[str, list[float]]
PLOTTED_SETTINGS = ("fast", *PEERS)
# Mean returns at 100,000 frames on v4, over the ten seeds that XQC's authors published (arXiv 2509.25174).
XQC_RETURNS = {"Hopper": 2_828, "HalfCheetah": 8_597, "Walker2d": 3_612, "Ant": 3_018, "Humanoid": 3_265}


def main(table: Path = BENCHMARK_DIRECTORY / "results_learning.csv", out: Path = Path("learning.png")) -> None:
    curves = read_table(table)
    for suite, runs in SUITES.items():
        finished_runs = [run for run in runs if run in curves]
        print(f"\n{suite}: {len(finished_runs)} of {len(runs)} runs\n")
        if suite == "screen":
            if finished_runs == runs:  # The factors are orthogonal only in the complete design.
                _print_main_effects([curves[run] for run in runs])
        elif finished_runs:
            groups = _group_by_setting(curves, finished_runs)
            _print_final_returns(groups)
            if suite in ("final", "final-v4"):
                _print_ratios_to_xqc(groups)
    _plot_curves(_group_by_setting(curves, [run for run in curves if run.frames == 100_000]), out)


def _group_by_setting(curves: dict[Run, Curve], runs: Iterable[Run]) -> dict[tuple[str, str], list[Curve]]:
    groups = defaultdict(list)
    for run in sorted(runs):
        groups[run.setting, run.env].append(curves[run])
    return groups


def _print_final_returns(groups: dict[tuple[str, str], list[Curve]]) -> None:
    print("| setting | env | final return by seed | mean (95% interval) | curve mean | final over best | success | d |")
    for (setting, env), seeds in groups.items():
        returns, successes, drops = (
            np.array([curve[name][-1] for curve in seeds if curve[name]]) for name in ("returns", "successes", "drops")
        )
        low, high = compute_mean_interval(returns)
        retained = (returns / [max(curve["returns"]) for curve in seeds]).round(2)
        curve_means = np.array([np.mean(curve["returns"]) for curve in seeds]).round()
        columns = (returns, curve_means, retained, successes, drops)
        cells = [" / ".join(f"{value:,g}" for value in values) for values in columns]
        cells.insert(1, f"{returns.mean():,.0f} ({low:,.0f} to {high:,.0f})")
        print("|", " | ".join([setting, env, *cells]), "|")


def _print_ratios_to_xqc(groups: dict[tuple[str, str], list[Curve]]) -> None:
    """Print each task's ratio, and their mean. The interval resamples seeds within tasks, with XQC's returns fixed."""
    ratios = {
        env: np.array([curve["returns"][-1] for curve in seeds]) / XQC_RETURNS[env.partition("-")[0]]
        for (_, env), seeds in groups.items()
    }
    print("\nRatio to XQC:", ", ".join(f"{env} {values.mean():.2f}" for env, values in ratios.items()))
    for name, estimate in zip(("Mean", "IQM"), estimate_mean_and_iqm(list(ratios.values())), strict=True):
        print(f"{name}: {estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})")


def _print_main_effects(curves: list[Curve]) -> None:
    """Print the change in a run's mean return, relative to its task's, from each factor's low level to its high one."""
    design = np.array(SCREENING_DESIGN, dtype=bool)
    is_high, is_second_task = design[:, :-1], design[:, -1]
    returns = np.array([np.mean(curve["returns"]) for curve in curves])
    scores = returns / np.where(is_second_task, returns[is_second_task].mean(), returns[~is_second_task].mean())
    effects = np.array([scores[column].mean() - scores[~column].mean() for column in is_high.T])
    print("| factor | low | high | effect |")
    for (name, (low, high)), effect in zip(FACTORS.items(), effects, strict=True):
        print(f"| {name} | {low} | {high} | {effect:+.0%} |")
    # Lenth's estimate for a design without replicates, which assumes that most of the effects are noise.
    magnitudes = np.abs(effects)
    standard_error = 1.5 * np.median(magnitudes[magnitudes <= 3.75 * np.median(magnitudes)])
    print(f"\nStandard error of an effect: {standard_error:.0%}")
    print("Mean return by run:", " / ".join(f"{value:,.0f}" for value in returns))


def _plot_curves(groups: dict[tuple[str, str], list[Curve]], out: Path) -> None:
    envs = [env for env in V5_ENVS if any((setting, env) in groups for setting in PLOTTED_SETTINGS)]
    with write_figure(out, (12, 2.9)) as figure:
        for env, axes in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
            for index, setting in enumerate(PLOTTED_SETTINGS):
                if seeds := groups.get((setting, env)):
                    frames = np.array(seeds[0]["eval_frames"]) / 1_000
                    returns = np.array([curve["returns"] for curve in seeds])
                    axes.plot(frames, returns.mean(0), color=f"C{index}", label=setting)
                    axes.plot(frames, returns.T, color=f"C{index}", alpha=0.2)
            axes.set(title=env, xlabel="thousand frames")
        figure.axes[0].set_ylabel("evaluation return")
        legend = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(PLOTTED_SETTINGS), frameon=False)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

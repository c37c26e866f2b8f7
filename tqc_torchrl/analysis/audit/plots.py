"""Figures of an audit report."""

import math
from typing import Any

import numpy as np

from tqc_torchrl.analysis.plots import create_figure, render_figure, wrap_label

_CRITIC_COLOR, _MEASURED_COLOR, _WRONG_SLOPE_COLOR = "C0", "C1", "C3"
_REFERENCE_LINE = {"color": "gray", "linewidth": 1}
_MAX_SWEEP_COLUMNS = 6
_MIN_FIGURE_WIDTH = 6.5  # Inches.


def render_figures(report: dict[str, Any]) -> dict[str, bytes | None]:
    """Map each figure's file name to its PNG data, or to None if the report omits that measurement."""
    images: dict[str, bytes | None] = {}
    for name in _FIGURES:
        images[f"{name}.png"] = None
        if report[name] is not None:
            with create_figure((1, 1)) as figure:
                draw_figure(figure, report, name)
                images[f"{name}.png"] = render_figure(figure)
    return images


def draw_figure(figure: Any, report: dict[str, Any], name: str) -> None:
    """Draw the measurement `name` under a title that identifies the env and the run. Sets the figure's size."""
    title, draw_panels = _FIGURES[name]
    draw_panels(figure, report)
    source = f", run {report['run']} at {report['frames']:,} frames" if report["run"] else ""
    figure.suptitle(wrap_label(f"{title}: {report['env']}{source}", figure.get_figwidth() - 0.5))


def _draw_bias(figure: Any, report: dict[str, Any]) -> None:
    figure.set_size_inches(9, 4.1)
    scatter_axes, interval_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    scatter_axes.scatter(report["returns"], report["estimates"], s=12, alpha=0.6, color=_CRITIC_COLOR)
    scatter_axes.axline((report["returns"][0],) * 2, slope=1, **_REFERENCE_LINE)
    scatter_axes.set(xlabel="measured soft return", ylabel="critic's estimate")
    scatter_axes.set_title("States above the line are overestimated", fontsize="medium")
    for index, name in enumerate(("bias", "truncated_bias")):
        interval_axes.plot([index, index], report[f"{name}_interval"], color=_CRITIC_COLOR)
        interval_axes.plot(index, report[name], "o", color=_CRITIC_COLOR)
    interval_axes.axhline(0, **_REFERENCE_LINE)
    interval_axes.set_xticks([0, 1], ["all", f"kept at d = {report['drop_per_critic']:.3g}"])
    interval_axes.set(xlim=(-0.5, 1.5), xlabel="atoms in the estimate", ylabel="estimate minus measured return")
    interval_axes.set_title("Mean, with 95% interval", fontsize="medium")


def _draw_distribution(figure: Any, report: dict[str, Any]) -> None:
    levels, fractions, examples = (report["distribution"][name] for name in ("levels", "share_below", "examples"))
    figure.set_size_inches(max(3.2 * (1 + len(examples)) + 0.6, _MIN_FIGURE_WIDTH), 4)
    calibration_axes, *example_axes = figure.subplots(1, 1 + len(examples), squeeze=False)[0]
    values, bounds = ([fraction[name] for fraction in fractions] for name in ("value", "interval"))
    calibration_axes.plot(levels, values, "o-", color=_MEASURED_COLOR, label="measured returns")
    band = {"color": _MEASURED_COLOR, "alpha": 0.2, "linewidth": 0, "label": "95% interval"}
    calibration_axes.fill_between(levels, *np.transpose(bounds), **band)
    calibration_axes.plot([0, 1], [0, 1], label="exact calibration", **_REFERENCE_LINE)
    calibration_axes.set(xlabel="quantile level of the atoms", ylabel="fraction of returns below")
    calibration_axes.set_title("All states", fontsize="medium")
    for axes, example in zip(example_axes, examples, strict=True):
        for atoms in example["atoms"]:
            axes.ecdf(atoms, color=_CRITIC_COLOR, alpha=0.7, label="each critic's atoms")
        axes.ecdf(example["returns"], color=_MEASURED_COLOR)
        axes.set(xlabel="soft return", ylabel="cumulative probability")
        axes.locator_params(axis="x", nbins=4)
        axes.set_title(f"Step {example['step']} of an episode", fontsize="medium")
    _add_legend(figure)


def _draw_ranking(figure: Any, report: dict[str, Any]) -> None:
    returns, estimates = (np.array(report["ranking"][name]) for name in ("returns", "estimates"))
    returns, estimates = (values - values.mean(1, keepdims=True) for values in (returns, estimates))
    figure.set_size_inches(_MIN_FIGURE_WIDTH, 4.8)
    axes = figure.subplots()
    axes.scatter(returns[:, 1:], estimates[:, 1:], s=14, color=_CRITIC_COLOR, label="random action")
    axes.scatter(returns[:, 0], estimates[:, 0], s=24, color=_MEASURED_COLOR, label="the policy's action")
    axes.axhline(0, **_REFERENCE_LINE)
    axes.axvline(0, **_REFERENCE_LINE)
    axes.set(xlabel="measured soft return minus the state's mean", ylabel="critic's estimate minus the state's mean")
    _add_legend(figure)


def _draw_sweeps(figure: Any, report: dict[str, Any]) -> None:
    curves = report["sweeps"]["curves"]
    column_count = min(curves[-1]["dimension"] + 1, _MAX_SWEEP_COLUMNS)
    column_count = column_count if column_count > 2 else min(4, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    figure.set_size_inches(max(3 * column_count, 9), 2.4 * row_count + 0.9)
    for index, curve in enumerate(curves):
        axes, actions = figure.add_subplot(row_count, column_count, index + 1), curve["actions"]
        axes.plot(actions, curve["estimates"], color=_CRITIC_COLOR, label="critic's estimate")
        axes.errorbar(
            actions, curve["returns"], curve["margins"], color=_MEASURED_COLOR, label="measured, 95% interval"
        )
        axes.axvline(curve["policy_action"], label="the policy's action", **_REFERENCE_LINE)
        for start in np.flatnonzero(curve["wrong_slope"]):
            axes.axvspan(*actions[start : start + 2], color=_WRONG_SLOPE_COLOR, alpha=0.2, lw=0, label="wrong slope")
        axes.set(xlabel=f"action[{curve['dimension']}]", ylabel="" if index % column_count else "change in soft return")
        axes.set_title(f"State {curve['state']}", fontsize="medium")
    _add_legend(figure)


def _add_legend(figure: Any) -> None:
    """List each label of the figure once, in a row below the panels."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles), frameon=False)


_FIGURES = {
    "bias": ("Bias", _draw_bias),
    "distribution": ("Calibration", _draw_distribution),
    "ranking": ("Action ranking", _draw_ranking),
    "sweeps": ("Action sweeps", _draw_sweeps),
}

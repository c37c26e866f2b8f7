"""Learning-curve figures, and the style and file handling shared by all figures."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqc_torchrl.analysis.curves import Axis, Experiment, read_experiments
from tqc_torchrl.analysis.metrics_csv import DEFAULT_METRIC
from tqc_torchrl.analysis.report import summarize_experiments
from tqc_torchrl.analysis.statistics import MIN_BOOTSTRAP_SAMPLES, compute_mean_interval
from tqc_torchrl.analysis.tables import Report, escape_unprintable
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra
from tqc_torchrl.files import validate_output_file, write_bytes_atomically

_AXIS_LABELS: dict[Axis, str] = {"frames": "frames", "seconds": "training seconds"}
_METRIC_LABELS = {"eval_return": "evaluation return", "eval_success": "success rate", "train_return": "training return"}
_FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".svgz", ".eps", ".ps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.parse_math", "text.usetex", "axes.spines.top", "axes.spines.right"], False),
    **dict.fromkeys(["pdf.fonttype", "ps.fonttype"], 42),  # TrueType: many publishers refuse Type 3 fonts.
}
_PANEL_WIDTH, _PANEL_HEIGHT, _MIN_FIGURE_WIDTH = 4.4, 3.3, 6.5  # Inches.
_CHARACTERS_PER_INCH = 10
_COLOR_COUNT, _LINE_STYLES = 10, ("-", "--", ":", "-.")
_MAX_INDIVIDUAL_CURVES = 30  # Per panel.


def plot_runs(
    directories: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    metric: str = DEFAULT_METRIC,
    labels: Sequence[str] = (),
    x_axis: Axis = "frames",
) -> Report:
    """Plot `metric` against frames or seconds to the image file `out`, in one panel per task.

    Runs are found, grouped and labeled as by `report_runs`, whose report is returned.

    >>> plot_runs("runs", "curves.pdf", metric="train_return")  # doctest: +SKIP
    """
    if x_axis not in _AXIS_LABELS:
        raise InputError(f"x_axis must be one of {', '.join(_AXIS_LABELS)}; got {x_axis!r}.")
    with write_figure(out, (_MIN_FIGURE_WIDTH, _PANEL_HEIGHT)) as figure:
        experiments = read_experiments(directories, metric, labels)
        draw_experiments(figure, experiments, x_axis)
    return summarize_experiments(experiments, None, {})


def draw_experiments(figure: Any, experiments: Sequence[Experiment], x_axis: Axis) -> None:
    """Draw one panel per task with one legend below them, and resize `figure` to fit both."""
    from matplotlib.ticker import EngFormatter

    tasks = list(dict.fromkeys(experiment.task for experiment in experiments))
    styles = {
        label: {
            "color": f"C{index % _COLOR_COUNT}",
            "linestyle": _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)],
        }
        for index, label in enumerate(dict.fromkeys(experiment.label for experiment in experiments))
    }
    column_count = len(tasks) if len(tasks) <= 3 else math.ceil(math.sqrt(len(tasks)))
    row_count, width = math.ceil(len(tasks) / column_count), max(_PANEL_WIDTH * column_count, _MIN_FIGURE_WIDTH)
    figure.set_size_inches(width, _PANEL_HEIGHT * row_count)
    metric, handles = experiments[0].metric, {}
    for index, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        task_experiments = [experiment for experiment in experiments if experiment.task == task]
        shows_runs = sum(len(experiment.runs) for experiment in task_experiments) <= _MAX_INDIVIDUAL_CURVES
        for experiment in task_experiments:
            handles[experiment.label] = _draw_experiment(axes, experiment, x_axis, styles[experiment.label], shows_runs)
        axes.set(xlabel=_AXIS_LABELS[x_axis], ylabel=_METRIC_LABELS.get(metric, metric), xlim=(0, None))
        axes.set_title(wrap_label(task, width / column_count - 1), loc="left")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    entries = []
    for label in handles:
        run_counts = sorted({len(experiment.runs) for experiment in experiments if experiment.label == label})
        count_text = f"{run_counts[0]} to {run_counts[-1]}" if len(run_counts) > 1 else run_counts[0]
        entries.append(wrap_label(f"{label} (n = {count_text})", width - 1))
    _add_legend(figure, list(handles.values()), entries)


def _draw_experiment(axes: Any, experiment: Experiment, x_axis: Axis, style: dict[str, str], shows_runs: bool) -> Any:
    points, values = experiment.interpolate_metric(x_axis)
    (mean_line,) = axes.plot(points, values.mean(0), marker="o", markersize=4, markevery=[-1], zorder=3, **style)
    if shows_runs and len(experiment.runs) > 1:
        for curve in experiment.curves:
            marker = "." if len(curve[x_axis]) == 1 else ""
            axes.plot(curve[x_axis], curve[experiment.metric], alpha=0.35, linewidth=0.5, marker=marker, **style)
    if len(values) > 2:  # The interval of two runs is 12.7 times their range, and would cover the axes.
        data_limits = axes.dataLim.frozen()
        axes.fill_between(points, *compute_mean_interval(values), color=style["color"], alpha=0.15, linewidth=0)
        if len(values) < MIN_BOOTSTRAP_SAMPLES:  # A t interval can be much wider than the data, and distort the scale.
            axes.dataLim.set(data_limits)
    return mean_line


def _add_legend(figure: Any, handles: list[Any], entries: list[str]) -> None:
    """Use as many columns as fit the figure's width, and add the legend's height so that the panels do not shrink."""
    options = {"loc": "outside lower center", "frameon": False, "handlelength": 3}
    width, height = figure.get_size_inches()
    single_column = figure.legend(handles, entries, **options)
    column_width = single_column.get_window_extent().width / figure.dpi + 0.2
    single_column.remove()
    legend = figure.legend(handles, entries, ncols=max(1, int(width / column_width)), **options)
    figure.set_size_inches(max(width, column_width), height + legend.get_window_extent().height / figure.dpi)


def wrap_label(text: str, width_inches: float) -> str:
    return textwrap.fill(escape_unprintable(text), int(width_inches * _CHARACTERS_PER_INCH), break_on_hyphens=False)


@contextmanager
def create_figure(size_inches: tuple[float, float]) -> Iterator[Any]:
    """Yield a matplotlib figure. The project's style applies inside the block only."""
    require_extra("plot", "matplotlib")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        yield Figure(figsize=size_inches, layout="constrained")


def render_figure(figure: Any, image_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=130)
    return buffer.getvalue()


@contextmanager
def write_figure(path: str | Path, size_inches: tuple[float, float]) -> Iterator[Any]:
    """Validate `path`, yield a figure, and write it atomically if the block succeeds."""
    validate_output_file(path := Path(path).expanduser(), _FIGURE_SUFFIXES)
    with create_figure(size_inches) as figure:
        yield figure
        write_bytes_atomically(path, render_figure(figure, path.suffix[1:].lower()))

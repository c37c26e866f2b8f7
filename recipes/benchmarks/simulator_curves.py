"""Plots results_simulator_curves.csv, from the metrics.csv of `tqc train` runs, and results_simulator_learning.csv."""

import csv
from collections import defaultdict
from pathlib import Path

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_DIRECTORY = Path(__file__).parent
Rows = list[dict[str, str]]


def read_rows(name: str) -> Rows:
    path = _DIRECTORY / f"results_simulator_{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def group_rows(rows: Rows, *columns: str) -> dict[tuple[str, ...], Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def plot_training_curve(axes: Axes, rows: Rows) -> None:
    frames, last_row = [int(row["frames"]) / 1e3 for row in rows], rows[-1]
    axes.plot(frames, [float(row["train_return"]) for row in rows], "o-", label="training episodes")
    axes.plot(frames[-1], float(last_row["eval_return"]), "*", markersize=12, clip_on=False, label="deterministic")
    axes.set(xlabel="thousand frames", ylim=(0, float(last_row["upper_bound"])))


def plot_contenders(axes: Axes, rows: Rows) -> None:
    for (contender, seed), run_rows in group_rows(rows, "contender", "seed").items():
        seconds, returns = ([float(row[column]) for row in run_rows] for column in ("seconds", "eval_return"))
        axes.plot(seconds, returns, "o-", label=f"{contender.upper()}, seed {seed}")
    axes.set(xlabel=f"seconds on {rows[0]['hardware']}")


def main(output_file: Path = _DIRECTORY.parents[1] / "docs/figures/simulators.png") -> None:
    panels = [(plot_training_curve, rows) for rows in group_rows(read_rows("curves"), "task").values()]
    for rows in group_rows(read_rows("learning"), "task", "hardware").values():
        if len(group_rows(rows, "contender")) > 1:
            panels.append((plot_contenders, rows))
    row_count = (len(panels) + 2) // 3
    figure = Figure(figsize=(11, 2.8 * row_count), layout="constrained")
    for index, (plot, rows) in enumerate(panels, 1):
        plot(axes := figure.add_subplot(row_count, 3, index), rows)
        axes.set(ylabel="return", xlim=(0, None))
        axes.set_title(rows[0]["task"], fontsize="medium")
        axes.legend(fontsize="small")
    figure.savefig(output_file, dpi=100)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

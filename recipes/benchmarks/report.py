"""The tables and the figure of the speed benchmark."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import median

from cases import Case

COLUMNS = ("updates_per_second", "frames_per_second", "first_update_seconds", "peak_megabytes")
Results = dict[tuple[str, str], list[dict[str, float]]]

_LABELS = {
    "tqc": "tqc_torchrl",
    "tqc bfloat16": "tqc_torchrl, mixed precision",
    "sbx": "SBX",
    "sb3": "sb3-contrib",
    "sb3 onednn": "sb3-contrib, oneDNN",
    "torchrl": "TorchRL, eager",
    "torchrl best": "TorchRL, optimized",
    "tqc loss": "tqc_torchrl loss, eager",
    "stock critics": "tqc_torchrl loss, eager, stock critics",
    "env only": "bare env.step loop",
    "limit": "matmul limit",
}


def read_results(path: Path) -> Results:
    results: Results = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            results[row["case"], row["contender"]].append({name: float(row[name]) for name in COLUMNS if row[name]})
    return results


def format_table(results: Results, cases: dict[str, Case]) -> str:
    """Return the medians, with the range of the repeats, as Markdown."""
    header = ["case", "contender", "updates/s", "frames/s", "speedup", "first update, s", "peak MB"]
    lines = [header, ["---"] * len(header)]
    for name, case in cases.items():
        tqc_rates = [row["frames_per_second"] for row in results[name, "tqc"]]
        for contender in (contender for contender in case.contenders if results[name, contender]):
            rows = results[name, contender]
            updates, frames, start_up, memory = ([row[key] for row in rows if key in row] for key in COLUMNS)
            rate = median(frames) if frames else median(updates) / case.updates_per_frame
            ratio = f"{median(tqc_rates) / rate:.2f}" if tqc_rates and contender != "tqc" else ""
            cells = [_format_range(updates), _format_range(frames), ratio, *map(_format_median, (start_up, memory))]
            lines.append([name if contender == "tqc" else "", _LABELS[contender], *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_figure(results: Results, path: Path) -> None:
    """Draw the frame rates of each case that has more than one contender."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for (name, contender), rows in results.items():
        if rows and contender != "limit":
            panels[name][contender] = [row["frames_per_second"] for row in rows]
    panels = {name: rates for name, rates in panels.items() if len(rates) > 1}
    if not panels:
        return
    figure = Figure(figsize=(3.2 * len(panels), 2.6), layout="constrained")
    for axes, (name, rates) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        order = sorted(rates, key=lambda contender, rates=rates: median(rates[contender]))
        for index, contender in enumerate(order):
            color = "C0" if contender in ("tqc", "tqc bfloat16") else "0.75"
            axes.barh(index, median(rates[contender]), color=color)
            axes.plot(rates[contender], [index] * len(rates[contender]), "k.", markersize=4)
        axes.set_yticks(range(len(order)), [_LABELS[contender] for contender in order])
        axes.set(title=name, xlabel="frames/s")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _format_median(values: list[float]) -> str:
    return f"{median(values):,.{0 if median(values) >= 30 else 1}f}" if values else ""


def _format_range(values: list[float]) -> str:
    if len(values) < 2:
        return _format_median(values)
    return f"{_format_median(values)} ({_format_median([min(values)])} to {_format_median([max(values)])})"

"""A run's figures as a table and a chart: `python -m benchmarks.report RESULTS.json [CHART.png]`."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
Row = Callable[[Figures], str]
"""Formats one pipeline's cell. It raises KeyError if that was not measured."""

STAGES = {"prepare": "Before the first window", "windows": "Windows", "finish": "After the last window"}


def markdown(results: Figures) -> str:
    """The whole report. Ratios are against the first pipeline, which is stock."""
    pipelines = results["pipelines"]
    rows = _rows(baseline=next(iter(pipelines.values())))
    cells = {title: [_cell(row, figures) for figures in pipelines.values()] for title, row in rows.items()}
    sections = [_table(["", *pipelines], [[title, *row] for title, row in cells.items() if any(row)])]
    if "paths" in results:
        body = [
            [name, rows["One window, ms"](path), f"{path['error']:.2%}", path["backend"]]
            for name, path in results["paths"].items()
        ]
        sections.append(_table(["Path", "One window, ms", "Features' error against FP32", "What ran"], body))
    if "cpu" in results:
        sections.append(cpu_table(results["cpu"]))
    sections += [["```", *figures["stages"], "```"] for figures in pipelines.values() if "stages" in figures]
    notes = [f"{name}: {figures['backend']}" for name, figures in pipelines.items() if "backend" in figures]
    notes += [f"{key}: {value}" for key, value in results["setup"].items()]
    sections.append([f"- {note}" for note in [*notes, *results.get("errors", ())]])
    return "\n\n".join("\n".join(lines) for lines in sections)


def cpu_table(figures: Figures) -> list[str]:
    """The table for what `cpu_window.measure` returns."""
    body = []
    for key, title in {"cpu_s": "CPU time, s", "wall_s": "Wall time, s"}.items():
        stock, ours = figures["stock"][key], figures["ours"][key]
        body.append([title, f"{stock:.1f}", f"{ours:.1f} ({stock / ours:.2f}x)"])
    body.append(["Logits' error against stock", "", f"{figures['error']:.1e}"])
    title = f"One {figures['side']}³ window on the CPU, threads: {figures['threads']}"
    return _table([title, "Stock FP32", "Ours"], body)


def _rows(baseline: Figures) -> dict[str, Row]:
    """The main table's rows, by their labels."""

    def with_ratio(pick: Callable[[Figures], float], digits: int) -> Row:
        def row(figures: Figures) -> str:
            ratio = "" if figures is baseline else _cell(lambda _: f" ({pick(baseline) / pick(figures):.2f}x)", figures)
            return f"{pick(figures):.{digits}f}{ratio}"

        return row

    def stage(key: str) -> Row:
        return lambda f: f"{f['seconds'][key]:.2f}"

    def median_click(first: int, last: int) -> Row:
        return lambda f: f"{statistics.median(f['correction_ms'][first - 1 : last]):.0f}"

    return {
        "One window, ms": with_ratio(lambda f: f["window_ms"], 2),
        "One window with its blend, ms": with_ratio(lambda f: f["blended_ms"], 2),
        **{f"{title}, s": stage(key) for key, title in STAGES.items()},
        "File to file, model loaded, s": with_ratio(lambda f: f["seconds"]["total"], 2),
        "The first command on a machine, s": lambda f: f"{f['first_command_s']:.2f}",
        "Each later command, s": with_ratio(lambda f: f["command_s"], 2),
        "Starting PyTorch and the device alone, s": lambda f: f"{f['bare_start_s']:.2f}",
        "A command through a server, s": lambda f: f"{f['server_command_s']:.2f}",
        "Peak GPU memory, GiB": lambda f: f"{f['memory_gib']:.2f}",
        "Voxels equal to stock FP32's": lambda f: f"{f['agreement']:.3%}",
        "Voxels that differ from stock FP32's": lambda f: f"{f['differing']:,}",
        "`scan.click` on a base, median of points 2 to 6, ms": median_click(2, 6),
        "`scan.click` on a base, tenth point, ms": median_click(10, 10),
        "`scan.click` on a base, points 1 to 10, ms": lambda f: ", ".join(f"{ms:.0f}" for ms in f["correction_ms"]),
        "Making a click's `labels` array, ms": lambda f: f"{f['correction_array_ms']:.0f}",
        "`infer` with one more point, ms": with_ratio(lambda f: f["click_ms"], 0),
        "Dice of `infer`'s mask with stock's": lambda f: f"{f['click_dice']:.3f}",
        "A scan ten times as long: peak GPU memory, GiB": lambda f: f"{f['long_memory_gib']:.1f}",
        "A scan ten times as long: change in time per window": lambda f: f"{f['long_per_window'] - 1:+.1%}",
        "A cohort of 20 scans, s": lambda f: f"{f['cohort_s']:.1f}",
        "Cohort time divided by its windows' time": lambda f: f"{f['cohort_ratio']:.2f}",
        "Cohort's host memory by quarter, GiB": lambda f: ", ".join(f"{gib:.1f}" for gib in f["cohort_host_gib"]),
        "First window, caches empty, s": lambda f: f"{f['cold_start_s']:.0f}",
        "First window, caches warm, s": lambda f: f"{f['warm_start_s']:.1f}",
    }


def _cell(row: Row, figures: Figures) -> str:
    try:
        return row(figures)
    except KeyError:
        return ""


def _table(header: Sequence[str], body: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)]


def chart(results: Figures, path: Path) -> None:
    """Draw each pipeline's seconds from file to file, by stage."""
    from matplotlib.figure import Figure

    times = {name: f["seconds"] for name, f in results["pipelines"].items() if "seconds" in f and name != "fast.yaml"}
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    axes = figure.subplots()
    ends = [0.0] * len(times)
    for (key, title), colour in zip(STAGES.items(), ("#9ecae1", "#2171b5", "#fdae6b"), strict=True):
        widths = [stages[key] for stages in times.values()]
        bars = axes.barh(list(times), widths, left=ends, label=title, color=colour)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.bar_label(bars, [f"{stages['total']:.2f} s" for stages in times.values()], padding=4)
    axes.set(xlabel=f"Seconds, file to file, on {results['setup']['device']}", xlim=(0, 1.12 * max(ends)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1]).read_text())
    print(markdown(loaded))
    if len(sys.argv) > 2:
        chart(loaded, Path(sys.argv[2]))

"""A run's figures as a table and a chart: `python -m benchmarks.report RESULTS.json [CHART.png]`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
STAGES = {"prepare": "Read and prepare", "windows": "Windows", "finish": "Labels and write"}


def table(results: Figures) -> str:
    """Markdown, one column for each pipeline. Ratios are against the first."""
    pipelines = {name: figures for name, figures in results["pipelines"].items() if "seconds" in figures}
    base = next(iter(pipelines.values()))

    def versus(pick: Callable[[Figures], float], digits: int) -> Callable[[Figures], str]:
        return lambda f: f"{pick(f):.{digits}f}" + ("" if f is base else f" ({pick(base) / pick(f):.2f}x)")

    def stage(key: str) -> Callable[[Figures], str]:
        return lambda f: f"{f['seconds'][key]:.2f}"

    rows: dict[str, Callable[[Figures], str]] = {
        "One window, ms": versus(lambda f: f["window_ms"], 2),
        "A window with its blend, ms": versus(lambda f: f["blended_ms"], 2),
        **{f"{title}, s": stage(key) for key, title in STAGES.items()},
        "File to file, s": versus(lambda f: f["seconds"]["total"], 2),
        "Whole command, s": versus(lambda f: f["command_s"], 1),
        "The first command, s": lambda f: f"{f['first_command_s']:.1f}",
        "Peak GPU memory, GiB": lambda f: f"{f['memory_gib']:.2f}",
        "Voxels equal to stock FP32": lambda f: f"{f['agreement']:.3%}",
        "Voxels that differ": lambda f: f"{f['differing']:,}",
        "Ten times as long: GPU memory, GiB": lambda f: f"{f['long_memory_gib']:.1f}",
        "Ten times as long: time per window": lambda f: f"{f['long_per_window'] - 1:+.1%}",
        "A further click, ms": versus(lambda f: f["click_ms"], 0),
        "Its mask's Dice with stock": lambda f: f"{f['click_dice']:.3f}",
        "20 scans, s (over their windows' time)": lambda f: f"{f['cohort_s']:.1f} ({f['cohort_ratio']:.2f})",
        "Their host memory by quarter, GiB": lambda f: ", ".join(f"{gib:.1f}" for gib in f["cohort_host_gib"]),
        "First window, caches empty, s": lambda f: f"{f['cold_start_s']:.0f}",
        "First window, caches warm, s": lambda f: f"{f['warm_start_s']:.1f}",
    }
    lines = [["", *pipelines], ["---"] * (len(pipelines) + 1)]
    for title, row in rows.items():
        if any(cells := [_cell(row, figures) for figures in pipelines.values()]):
            lines.append([title, *cells])
    if "paths" in results:
        lines += [[], ["Path", "One window, ms", "Error", "What ran"], ["---"] * 4]
        for name, path in results["paths"].items():
            lines.append([name, rows["One window, ms"](path), f"{path['error']:.2%}", path["backend"]])
    ran = [f"- {name}: {f.get('error') or f['backend']}" for name, f in results["pipelines"].items()]
    setup = [f"- {key}: {value}" for key, value in results["setup"].items()]
    return "\n".join([*(f"| {' | '.join(cells)} |" if cells else "" for cells in lines), "", *ran, *setup])


def _cell(row: Callable[[Figures], str], figures: Figures) -> str:
    try:
        return row(figures)
    except KeyError:  # Not measured for this pipeline.
        return ""


def chart(results: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    times = {name: f["seconds"] for name, f in results["pipelines"].items() if "seconds" in f and name != "fast.yaml"}
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(times)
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
    print(table(loaded))
    if len(sys.argv) > 2:
        chart(loaded, Path(sys.argv[2]))

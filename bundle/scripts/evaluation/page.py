"""An evaluation as one static page: each class's spread, the worst cases, and what could not be paired."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from .metrics import Metrics
from .pictures import RESULT_COLOUR, TRUTH_COLOUR
from .summary import Case, Evaluation, StructureRow, summarise_class

_PLOT_WIDTH = 300
_MOST_LISTED = 200


def write_page(evaluation: Evaluation, pictures: Sequence[str], path: Path) -> None:
    """Write the page. `pictures` has a data URL for each of the worst cases."""
    classes = evaluation.by_class()
    occurring = {name: rows for name, rows in classes.items() if any(row.metrics.dice is not None for row in rows)}
    lowest_first = sorted(occurring, key=lambda name: summarise_class(occurring[name])["mean_dice"])
    absent = [name for name in classes if name not in occurring]
    template = Template(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.substitute(
        scans=_counted(evaluation.scans, "scan"),
        classes=_counted(len(occurring), "class", "classes"),
        tolerance=f"{evaluation.tolerance_mm:g}",
        problems=_problems(evaluation),
        rows="\n".join(_class_row(name, occurring[name]) for name in lowest_first),
        absent=_folded(f"{_counted(len(absent), 'class', 'classes')} on neither side of any scan", absent),
        cases="\n".join(map(_case, evaluation.worst, pictures)) or "<p>The results equal the truth.</p>",
        result_colour=f"rgb{RESULT_COLOUR}",
        truth_colour=f"rgb{TRUTH_COLOUR}",
    )
    path.write_text(page, "utf-8", errors="backslashreplace")


def _class_row(name: str, rows: list[StructureRow]) -> str:
    """One class's row of the table, from its rows in all scans."""
    summary = summarise_class(rows)
    cells = [_number(summary["mean_dice"], 3), _number(summary["mean_surface_dice"], 3)]
    cells += [_number(summary["mean_hd95_mm"], 1)]
    cells += [str(summary[key]) for key in ("in_both", "missed", "extra", "in_neither")]
    numbers = "".join(f"<td>{cell}</td>" for cell in cells)
    return f'<tr><th scope="row">{escape(name)}</th><td>{_spread(name, rows)}</td>{numbers}</tr>'


def _spread(name: str, rows: list[StructureRow]) -> str:
    """A strip from 0 to 1 with a dot for each scan's Dice, a box for the middle half, and a line at the median."""
    scored = [(row.metrics.dice * _PLOT_WIDTH, row) for row in rows if row.metrics.dice is not None]
    places = [place for place, _ in scored]
    if len(places) > 1:
        low, median, high = statistics.quantiles(places, method="inclusive")
    else:
        low = median = high = places[0]
    # Steps of the golden ratio spread the dots evenly from top to bottom, so that equal scores all show.
    dots = "".join(
        f'<circle cx="{place:.1f}" cy="{5 + index * 0.618 % 1 * 14:.0f}" r="3">'
        f"<title>{escape(row.scan)}: {row.metrics.dice:.3f}</title></circle>"
        for index, (place, row) in enumerate(scored)
    )
    return (
        f'<svg viewBox="-4 0 {_PLOT_WIDTH + 8} 24" role="img" aria-label="Dice of {escape(name)}">'
        f'<path class="axis" d="M0 0v24M{_PLOT_WIDTH // 2} 0v24M{_PLOT_WIDTH} 0v24"/>'
        f'<rect x="{low:.1f}" y="2" width="{high - low:.1f}" height="20"/>{dots}'
        f'<path class="median" d="M{median:.1f} 1v22"/></svg>'
    )


def _case(case: Case, picture: str) -> str:
    """One of the worst cases, as a figure with its caption."""
    name = escape(case.row.name)
    scan = escape(case.row.scan)
    return (
        f'<figure><img src="{picture}" alt="Outlines of {name} in {scan}">'
        f"<figcaption><b>{name}</b> in {scan}, slice {case.section.index}<br>{_verdict(case.row.metrics)}</figcaption>"
        "</figure>"
    )


def _verdict(metrics: Metrics) -> str:
    """The numbers under a worst case's picture, as HTML."""
    if not metrics.volume_ml:
        return f"Missed: {metrics.truth_volume_ml:,.1f} ml in the truth"
    if not metrics.truth_volume_ml:
        return f"Not in the truth: {metrics.volume_ml:,.1f} ml in the result"
    distance = "" if metrics.hd95_mm is None else f", HD95 {metrics.hd95_mm:.1f} mm"
    return (
        f"Dice {metrics.dice:.3f}{distance}<br>"
        f"{metrics.volume_ml:,.1f} ml, against {metrics.truth_volume_ml:,.1f} ml in the truth"
    )


def _problems(evaluation: Evaluation) -> str:
    """Folded lists of all that is missing from the numbers."""

    def structures(counts: Mapping[str, int]) -> list[str]:
        return [f"{name}, in {_counted(count, 'scan')}" for name, count in counts.items()]

    lists = {
        "Scans that could not be evaluated": list(evaluation.failed.values()),
        "Files without a partner": [f"{path}: {reason}" for path, reason in evaluation.unpaired_files.items()],
        "Structures of the results that the truth has no name for": structures(evaluation.only_in_results),
        "Structures of the truth that the results have no name for": structures(evaluation.only_in_truth),
        "Scans with voxels that the truth says to ignore": [
            f"{scan}: {share:.1%} of the voxels" for scan, share in evaluation.ignored_shares.items()
        ],
    }
    folded = "".join(_folded(f"{title}: {len(items)}", items) for title, items in lists.items())
    return f'<section class="problems"><h2>Left out</h2>{folded}</section>' if folded else ""


def _folded(title: str, items: Sequence[str]) -> str:
    """A list that opens at a click on its title, as HTML. Nothing if there are no items."""
    if not items:
        return ""
    shown: Iterable[str] = items
    if len(items) > _MOST_LISTED:
        shown = [*items[:_MOST_LISTED], "evaluation.json has the rest."]
    return f"<details><summary>{title}</summary><ul>{''.join(f'<li>{escape(item)}' for item in shown)}</ul></details>"


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"

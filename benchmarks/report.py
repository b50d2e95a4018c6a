"""Figures as JSON, Markdown tables and a picture."""

import json
import os
import platform
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure as Picture

from benchmarks.feed import FEED, INGEST, OURS
from benchmarks.measure import Figure


@cache
def _machine() -> dict[str, object]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    versions = {name: version(name) for name in ("jax", "numpy", "pyarrow", "tensorstore") if find_spec(name)}
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "python": platform.python_version()} | versions


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return "not measured"
    low, high = _number(min(figure.samples)), _number(max(figure.samples))
    return _number(figure.median) + (f" ({low}-{high})" if low != high else "")


def _grids(figures: list[Figure]) -> dict[str, tuple[list[str], list[str], dict[tuple[str, str], Figure]]]:
    """Each table's rows, columns and cells, in the order in which they were measured."""
    cells: dict[str, dict[tuple[str, str], Figure]] = {}
    for figure in figures:
        cells.setdefault(figure.table, {})[figure.row, figure.column] = figure
    return {
        table: (list(dict.fromkeys(row for row, _ in grid)), list(dict.fromkeys(column for _, column in grid)), grid)
        for table, grid in cells.items()
    }


def tables(figures: list[Figure]) -> str:
    """Medians, with the least and the greatest sample."""
    lines = []
    for table, (rows, columns, cells) in _grids(figures).items():
        body = [[row, *(_cell(cells.get((row, column))) for column in columns)] for row in rows]
        lines += [f"| {' | '.join(line)} |" for line in ([table, *columns], ["---"] * (1 + len(columns)), *body)] + [""]
    return "\n".join(lines)


def plot(figures: list[Figure], path: Path) -> None:
    """The feed and the ingest, if they were measured."""
    if FEED not in (grids := _grids(figures)):
        return
    picture = Picture(figsize=(10, 6), layout="constrained")
    names = grids[FEED][0]
    for axes, table in zip(picture.subplots(2), (FEED, INGEST), strict=True):
        rows, columns, cells = grids[table]
        width = 0.85 / len(rows)
        for index, row in enumerate(rows):
            series = [cells[row, column] for column in columns]
            medians = np.array([one.median for one in series])
            spread = medians - [min(one.samples) for one in series], [max(one.samples) for one in series] - medians
            places = np.arange(len(columns)) + (index - (len(rows) - 1) / 2) * width
            axes.bar(
                places,
                medians,
                width,
                yerr=spread,
                label=row,
                color=f"C{names.index(row)}",
                alpha=1 if row == OURS else 0.55,
                ecolor="0.3",
            )
        axes.set(title=table, yscale="log", xticks=range(len(columns)), xticklabels=columns)
        axes.yaxis.set_major_formatter("{x:g}")
    picture.legend(*picture.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    picture.savefig(path, dpi=100)


def write(figures: list[Figure], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    described = [asdict(figure) | {"median": figure.median} for figure in figures]
    (out / "results.json").write_text(json.dumps({"machine": _machine(), "figures": described}, indent=1) + "\n")
    (out / "results.md").write_text(tables(figures))

"""Drawing a chart at a paper's column width: a panel for each data set, no title, and the legend below."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from capsbench.report.table import pages
from capsbench.settings.wording import typed

COLUMN_INCHES, PANEL_INCHES, LINE_INCHES = 3.3, 1.55, 0.16
LEAST_INCHES, PAGE_INCHES = 1.8, 6.5
LEGEND_CHARACTERS, ROW_CHARACTERS = 52, 22  # in one line
DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")
MARKERS, MOST_MARKERS = "osD^v", 8
MOST_COLOURS = 6  # beyond these, markers help to tell routers apart
MOST_TICKS = 5
OVER = ", over "  # in a panel's name, between its data set and its control

Style = dict[str, Any]
Plot = Callable[[Axes, pd.DataFrame, dict[str, Style]], None]


def draw(frame: pd.DataFrame, plot: Plot, x_label: str, y_label: str, colours: dict[str, str]) -> Iterator[Figure]:
    """`frame` has the columns panel, arm, x and y. Panels that do not fit on a page go on in another figure."""
    styles: dict[str, Style] = {}
    is_crowded = len(set(colours.values())) > MOST_COLOURS  # then each arm has a marker of its own too
    for arm, colour in colours.items():
        variant = sum(style["color"] == colour for style in styles.values())  # of one router
        marker = MARKERS[(variant + len(styles) if is_crowded else variant) % len(MARKERS)]
        styles[arm] = {"color": colour, "linestyle": DASHES[variant % 4], "marker": marker}
    panels = [panel for _, panel in frame.groupby("panel", sort=False)]
    columns = 2 if len(panels) > 2 and plot is not rows else 1
    heights = [_height(panel, plot, len(panels)) for panel in panels[::columns]]
    for page in pages(heights, PAGE_INCHES - _legend(styles, plot)[2]):
        shown = panels[columns * page[0] : columns * (page[-1] + 1)]
        yield _figure(shown, [heights[n] for n in page], columns, plot, styles, x_label, y_label, len(panels) > 1)


def _height(panel: pd.DataFrame, plot: Plot, panels: int) -> float:
    if plot is rows:
        lines = [len(textwrap.wrap(arm, ROW_CHARACTERS)) for arm in panel.arm.unique()]
        return 0.6 + LINE_INCHES * len(lines) * (0.3 + 0.85 * max(lines))
    return PANEL_INCHES * (1.25 if panels == 1 or plot is rates else 1)


def _legend(styles: dict[str, Style], plot: Plot) -> tuple[list[str], int, float]:
    """Its labels, how many stand side by side, and its height."""
    labels = [textwrap.fill(arm, LEGEND_CHARACTERS - 6) for arm in styles]
    across = max(1, min(len(labels), LEGEND_CHARACTERS // (6 + max(map(len, labels)))))
    return (
        labels,
        across,
        0 if plot is rows else LINE_INCHES * sum(1 + own.count("\n") for own in labels[::across]) + 0.1,
    )


def _figure(
    panels: Sequence[pd.DataFrame],
    heights: Sequence[float],
    columns: int,
    plot: Plot,
    styles: dict[str, Style],
    x_label: str,
    y_label: str,
    has_titles: bool,
) -> Figure:
    labels, across, legend = _legend(styles, plot)
    figure = Figure(figsize=(COLUMN_INCHES, max(LEAST_INCHES, 0.3 + sum(heights) + legend)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    scales: dict[str, Axes] = {}  # gains on one data set share theirs
    for number, panel in enumerate(panels):
        dataset = panel.panel.iloc[0].partition(OVER)[0]
        axes = scales[dataset] = figure.add_subplot(grid[number], sharex=scales.get(dataset))
        axes.locator_params(axis="x", nbins=MOST_TICKS if columns == 1 else 3)
        plot(axes, panel, styles)
        if panel.y_label.iloc[0] and panel.y.max() > 10 * panel.y.min():  # a panel of speeds
            axes.set_yscale("log", subs=[])
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(
            textwrap.fill(x_label, (32 if plot is rows else 48) // columns) if number >= len(panels) - columns else ""
        )
        axes.set_ylabel(
            "" if number % columns else textwrap.fill(panel.y_label.iloc[0] or y_label, 24 if columns == 1 else 18)
        )
        if has_titles:
            axes.set_title(textwrap.fill(panel.panel.iloc[0], 32 if columns == 1 else 18), loc="left")
    if legend:
        handles = [Line2D([], [], **style) for style in styles.values()]
        figure.legend(handles, labels, loc="outside lower center", ncols=across, frameon=False, columnspacing=1)
    return figure


def rows(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    """A row for each router: its seeds as dots and their mean, with any interval, and then a line at zero."""
    arms = list(panel.groupby("arm", sort=False))
    for row, (arm, own) in enumerate(arms):
        colour = styles[str(arm)]["color"]
        axes.scatter(own.x, [row + 0.22] * len(own), s=9, color=colour, alpha=0.6, linewidths=0)
        axes.plot(own.x.mean(), row, marker="D", color=colour)
        if isinstance(interval := own.y.iloc[0], tuple) and interval:
            axes.plot(interval, [row, row], color=colour, linewidth=1.8)
    if isinstance(panel.y.iloc[0], tuple):
        axes.axvline(0, color="black", linewidth=0.7)
    axes.set_yticks(range(len(arms)), [textwrap.fill(str(arm), ROW_CHARACTERS) for arm, _ in arms])
    axes.set_ylim(len(arms) - 0.4, -0.6)


def curves(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    """The mean and standard deviation over seeds."""
    for arm, own in panel.groupby("arm", sort=False):
        by_x = own.groupby("x").y
        mean, spread = by_x.mean(), by_x.std()
        style = styles[str(arm)]
        axes.plot(mean, **style)[0].set_markevery(math.ceil(len(mean) / MOST_MARKERS))
        axes.fill_between(mean.index, mean - spread, mean + spread, color=style["color"], alpha=0.2, linewidth=0)
    axes.locator_params("x", integer=bool((panel.x % 1 == 0).all()))  # there is no pass 1.5


def rates(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    curves(axes, panel, styles)
    axes.set_xscale("log")
    values = sorted(panel.x.unique().tolist())
    shown = values[:: math.ceil(len(values) / MOST_TICKS)]
    axes.set_xticks(shown, map(typed, shown), rotation=60, ha="right", rotation_mode="anchor")
    axes.minorticks_off()


def steps(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    """Against a setting's values, evenly spaced. Each x is a rank and a label."""
    values = sorted(set(panel.x))
    placed = panel.assign(x=panel.x.map(values.index))
    curves(axes, placed, styles)
    for arm, own in placed.groupby("arm", sort=False):
        axes.scatter(own.x, own.y, s=6, color=styles[str(arm)]["color"], alpha=0.6, linewidths=0)
    labels = [label for _, label in values]
    slant: Style = {"rotation": 40, "ha": "right"} if sum(map(len, labels)) > 16 else {}
    axes.set_xticks(range(len(values)), labels, **slant)


def scatter(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    for arm, own in panel.groupby("arm", sort=False):
        axes.plot(own.x, own.y, **styles[str(arm)], linewidth=0, alpha=0.8)
    axes.set_xlim(0, 1.1 * panel.x.max())


def means(axes: Axes, panel: pd.DataFrame, styles: dict[str, Style]) -> None:
    """A marker for each router, over its seeds as dots."""
    for arm, own in panel.groupby("arm", sort=False):
        axes.scatter(own.x, own.y, s=3, color=styles[str(arm)]["color"], alpha=0.5, linewidths=0)
        axes.plot(own.x.mean(), own.y.mean(), **styles[str(arm)], linewidth=0, markersize=4.5)

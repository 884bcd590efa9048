"""How every figure looks."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib as mpl
import matplotlib.style
from loky import ProcessPoolExecutor, cpu_count
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from capsbench.console import say
from capsbench.extensions.finding import builtin
from capsbench.settings.names import controls
from capsbench.settings.study import main_routers

# Okabe and Ito's colours, then Tol's, which colour-blind readers can tell apart best.
_OKABE_ITO = ("#555555", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_TOL = ("#332288", "#999933", "#661100", "#AA4499", "#EE3377", "#882255", "#CC3311", "#BBCC33", "#004488", "#997700")
_OTHERS = ("#8C564B", "#17BECF", "#7F3C8D", "#F2B701", "#11A579", "#E73F74", "#3969AC", "#80BA5A", "#A5AA99")
COLOURS = (*_OKABE_ITO, *_TOL, *_OTHERS)
SPARE_COLOURS = ("#EE8866", "#44AA99", "#117733", "#DDCC77", "#6699CC")
FIGURES_A_WORKER = 15  # which pay for its start
FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")


@contextmanager
def house_style(for_slides: bool = False) -> Iterator[None]:
    """By default for print at column width. Matplotlib warns of each character that no font has; this says so once."""
    installed = set(fontManager.get_font_names())
    own: dict[str, object] = {
        "text.parse_math": False,
        "savefig.dpi": 250,
        "pdf.fonttype": 42,
        "axes.formatter.useoffset": False,
    }
    own |= {"font.family": [font for font in FONTS if font in installed], "lines.markersize": 3.5}
    own |= {"savefig.dpi": 150} if for_slides else {}
    points = 11 if for_slides else 8.2
    own |= dict.fromkeys(("font.size", "axes.labelsize", "axes.titlesize"), points)
    own |= dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 0.92 * points)
    with (
        mpl.style.context(["seaborn-v0_8-whitegrid", "seaborn-v0_8-paper", own]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", "Glyph")
        yield
    if any("Glyph" in str(warning.message) for warning in caught):
        say("Some characters are drawn as boxes, since no font here has them. Noto Sans CJK has Chinese.")


def saved(figure: Figure) -> dict[str, bytes]:
    """By suffix. The same figure gives the same bytes."""
    figure.savefig(png := io.BytesIO(), format="png")
    figure.set_layout_engine("none")  # it is laid out now
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def each_saved(figures: Sequence[Figure]) -> Iterator[dict[str, bytes]]:
    """Saving takes most of a report's time, so many figures go to other processes."""
    if (workers := min(cpu_count(), len(figures) // FIGURES_A_WORKER)) < 2:
        yield from map(saved, figures)
        return
    with ProcessPoolExecutor(workers) as pool:
        yield from pool.map(_saved_in_style, figures)


def _saved_in_style(figure: Figure) -> dict[str, bytes]:
    with house_style():
        return saved(figure)


def router_colours(methods: Iterable[str]) -> dict[str, str]:
    """A built-in router has the same colour in every report."""
    fixed = dict.fromkeys([*main_routers(), *builtin("router"), *controls()])
    others = sorted(set(methods) - fixed.keys())
    return dict(zip(fixed, cycle(COLOURS))) | dict(zip(others, cycle(SPARE_COLOURS)))

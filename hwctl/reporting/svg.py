"""Rendering of matplotlib figures as inline SVG, in the report's style."""

import io
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

COLOURS = ["#2a6fb5", "#e08a1e", "#3a9a6b", "#c8453c", "#8561b3", "#8c6a4f", "#d674ad", "#6f7780", "#a3a329", "#35a9bd"]
FULL_WIDTH_INCHES = 10.0
HALF_WIDTH_INCHES = 4.9
_MATPLOTLIB_STYLE = {
    "axes.edgecolor": "#b9c0c8",
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "font.size": 9,
    "grid.color": "#edf0f3",
    "legend.frameon": False,
    "svg.fonttype": "none",  # keeps text selectable, in the browser's fonts
    "svg.hashsalt": "hwctl",
    "text.parse_math": False,  # user-defined names may contain $
    "xtick.color": "#59626c",
    "ytick.color": "#59626c",
}


class Chart(NamedTuple):
    """A chart's SVG markup, title and caption, which the `page.html` template embeds in the report."""

    title: str
    svg: str
    caption: str
    is_full_width: bool


def render_chart(
    title: str, draw: Callable[[Figure], str], width_inches: float = FULL_WIDTH_INCHES, height_inches: float = 3.0
) -> Chart:
    """Draw a figure and convert it to SVG.

    Args:
        title: The chart's heading, which may be empty.
        draw: A function that draws on the empty Matplotlib `Figure` that it receives, and returns the caption.
        width_inches: The width of the figure, in inches. The chart spans the page if this equals `FULL_WIDTH_INCHES`.
        height_inches: The height of the figure, in inches.

    Returns:
        The chart, with an `<svg>` element that can be embedded in HTML.
    """
    svg_buffer = io.StringIO()
    with matplotlib.style.context(["default", _MATPLOTLIB_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support|constrained_layout")
        figure = Figure((width_inches, height_inches), layout="constrained")
        caption = draw(figure)
        figure.savefig(svg_buffer, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg_document = svg_buffer.getvalue()
    svg_element = svg_document[svg_document.index("<svg") :]
    svg_element = re.sub(
        r'(<g) id="\w+"', r"\1", svg_element
    )  # every figure has the same group ids, and HTML ids must be unique
    return Chart(title, svg_element, caption, is_full_width=width_inches == FULL_WIDTH_INCHES)

"""The look that all figures share."""

from typing import Any

from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
# Its yellow is left out, being faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, _, BLACK = COLOURS
DASHES = ("-", "--", "-.", ":")
COLOUR_MAP = "viridis"
BAND_OPACITY = 0.2


def line(index: int) -> dict[str, Any]:
    """Keywords for `Axes.plot`. Dashes tell lines apart in grey, and past seven colours."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def literal(text: object) -> str:
    """A user's text as a label, where dollar signs would otherwise start a formula."""
    printable = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return printable.replace("$", r"\$")


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)

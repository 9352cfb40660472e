"""Numbers as researchers write them, such as 8/255."""

import math
from fractions import Fraction

from advbench.base.errors import InputError

ANY_RADIUS = "any"
"""How records name the radius of a threat that admits every image."""
TEXT_RADIUS = rf"{ANY_RADIUS}|[\d./e-]+(\+[\d./e-]+)+"
EIGHT_BIT = ", 8-bit"
"""It follows the name of a threat that admits only such images."""


def parse_number(text: str | float, what: str) -> float:
    try:
        return float(Fraction(text.strip())) if isinstance(text, str) else float(text)
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise InputError(f"{what} must be a decimal or a fraction such as 8/255, not {text!r}.") from None


def format_eps(eps: float | str) -> str:
    """A radius that is no single number, such as a union's, is text already."""
    if isinstance(eps, str) or eps == math.inf:
        return eps if isinstance(eps, str) else ANY_RADIUS
    levels = round(eps * 255)
    return f"{levels}/255" if 0 < eps < 1 and math.isclose(eps * 255, levels) and levels % 51 else f"{eps:.10g}"

"""Numbers as researchers write them, such as 8/255."""

import math
from fractions import Fraction

from advbench.base.errors import InputError


def parse_number(text: str | float, what: str) -> float:
    try:
        return float(Fraction(text.strip())) if isinstance(text, str) else float(text)
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise InputError(f"{what} must be a decimal or a fraction such as 8/255, not {text!r}.") from None


def format_eps(eps: float) -> str:
    levels = round(eps * 255)
    return f"{levels}/255" if 0 < eps < 1 and math.isclose(eps * 255, levels) and levels % 51 else f"{eps:.10g}"

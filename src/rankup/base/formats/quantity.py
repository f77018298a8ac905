"""Kubernetes quantities such as `500m`, `400Gi` and `1e3`, as exact fractions."""

from __future__ import annotations

import math
import re
from fractions import Fraction

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_FORM = re.compile(r"([+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]*))")


def parse(text: str | float) -> Fraction:
    """The quantity in cores or bytes. Raises ValueError where the API server would refuse it."""
    found = _FORM.fullmatch(str(text))
    if found:
        number, exponent, suffix = found.groups()
        if suffix in _BINARY:
            return Fraction(number) * (1 << _BINARY[suffix])
        if exponent or suffix in _DECIMAL:
            return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])
    raise ValueError(f"{text!r} is not a quantity such as 8, 500m or 64Gi")


def of_bytes(amount: Fraction | int) -> str:
    """The shortest exact binary form."""
    whole = math.ceil(amount)
    for suffix, bits in reversed(_BINARY.items()):
        if whole and whole % (1 << bits) == 0:
            return f"{whole >> bits}{suffix}"
    return str(whole)


def of_cores(amount: Fraction | int) -> str:
    """Whole cores, or else millicores."""
    return str(int(amount)) if amount == int(amount) else f"{math.ceil(amount * 1000)}m"

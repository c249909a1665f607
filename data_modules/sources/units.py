"""Telling whether two spellings of a unit mean the same."""

import re

_SAME = {
    "K": ("kelvin", "degk", "degreek", "degreesk", "degreeskelvin"),
    "degC": ("celsius", "°c", "degc", "degreec", "degreesc", "degreecelsius", "degreescelsius"),
    "m": ("meter", "meters", "metre", "metres"),
    "hPa": ("mb", "mbar", "millibar", "millibars", "hpa"),
    "Pa": ("pascal", "pascals"),
    "s": ("sec", "second", "seconds"),
    "h": ("hr", "hour", "hours"),
    "d": ("day", "days"),
    "%": ("percent",),
}
_POWERS = str.maketrans("⁻¹²³", "-123")
_NAMES = {spelling: name for name, spellings in _SAME.items() for spelling in spellings}


def canonical_unit(unit: str) -> str:
    """One spelling of ``unit``: ``m/s``, ``m s**-1`` and ``m.s^-1`` are all ``m s-1``."""
    if name := _NAMES.get(re.sub("[ _]", "", unit.lower())):
        return name
    factors = []
    for number, part in enumerate(re.sub(r"\*\*|\^|[()]", "", unit.translate(_POWERS)).split("/")):
        for name, power in re.findall(r"([^\s.*\d-]+|[\d.]+(?:e-?\d+)?)(-?\d+)?", part):
            exponent = int(power or 1) * (-1 if number else 1)
            factors.append(
                _NAMES.get(name.lower(), name) + (str(exponent) if exponent != 1 else "")
            )
    return " ".join(sorted(factor for factor in factors if factor != "1"))

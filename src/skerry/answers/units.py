"""The unit at the end of a value. It may be left out, but two that are both given must agree."""

import re

SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "inch": "inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "oz": "ounce",
    "lb": "pound",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "second",
    "min": "minute",
    "h": "hour hr",
    "day": "",
    "week": "",
    "month": "",
    "year": "yr",
    "am": "",
    "pm": "",
    "mph": "",
    "kwh": "",
    "mb": "megabyte",
    "gb": "gigabyte",
    "unit": "",
    "dollar": "usd",
    "cent": "",
    "°": "degree deg",
    "rad": "radian",
}
CANONICAL = {spelling: unit for unit, others in SPELLINGS.items() for spelling in (unit, *others.split())}
CANONICAL |= {f"{spelling}s": unit for spelling, unit in CANONICAL.items() if len(spelling) > 1}
POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cubed": "3"}
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

# A single letter is a unit only after a space and a number: "2 m" is a length, and "2m" a product.
_NAME = "|".join(sorted((name for name in CANONICAL if len(name) > 1), key=len, reverse=True))
UNIT = (
    rf"(?:(?P<before>square|sq|cubic)\.? )?"
    rf"(?P<name>(?<![A-Za-z\\])(?:{_NAME})|(?<=[\d}}] )(?-i:[mgLshJNVW])|°(?: ?[CF])?)"
    r"(?:\^\{?(?P<power>[23])\}?| (?P<after>squared|cubed))?(?: ?/ ?[a-z]+(?:\^\{?2\}?)?)?(?![A-Za-z])"
)
ENDS_IN_UNIT = re.compile(rf"{UNIT}$", re.IGNORECASE)
BASE = re.compile(r"\(?(-?[\dA-F.]*\d[\dA-F.]*)\)?_\{? ?(\d+) ?\}?")


def split_unit(value: str) -> tuple[str, str]:
    """The value without its unit, and the unit's one name. "%" and a number's base count as units."""
    if value.endswith("%"):
        return value[:-1].strip(), "%"
    if base := BASE.fullmatch(value):
        return base[1], f"base {base[2]}"
    unit = ENDS_IN_UNIT.search(value)
    if not unit or not re.search(r"(?:[\d})]|\\pi) ?$", value[: unit.start()]):
        return value, ""
    name = unit["name"].lower()
    power = unit["power"] or POWERS.get((unit["before"] or unit["after"] or "").lower(), "")
    return value[: unit.start()].strip(), CANONICAL.get(name, name[0]) + power

"""The units that a table may state, in a heading or in a note, and conversions between them."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ..solvers.arrays import Floats
from .tables import UNITS, key_of


class Unit(NamedTuple):
    """A value in this unit is `factor * value + offset` in the base unit of its quantity."""

    symbol: str
    quantity: str
    factor: float = 1.0
    offset: float = 0.0

    def convert(self, values: Floats, target: Unit) -> Floats:
        """Return the values in another unit of the same quantity."""
        if self == target:
            return values
        return values * (self.factor / target.factor) + (self.offset - target.offset) / target.factor


def unit_key(text: str) -> str:
    """Return the text without case or punctuation, and with a digit for a superscript."""
    return key_of(unicodedata.normalize("NFKC", text.replace("º", "°")))


def _spellings() -> Iterator[tuple[str, Unit]]:
    """Yield each way of writing a unit, with that unit."""
    prefixes = {"": ("", 1.0), "k": ("kilo", 1e3), "M": ("mega", 1e6), "G": ("giga", 1e9)}
    for base, word, quantity in (
        ("W", "watt", "power"),
        ("VAr", "var", "reactive power"),
        ("VA", "voltampere", "apparent power"),
        ("Wh", "watthour", "energy"),
    ):
        for prefix, (long_prefix, factor) in prefixes.items():
            unit = Unit(prefix + base, quantity, factor)
            yield from ((name, unit) for name in (unit.symbol, long_prefix + word, f"{long_prefix}{word}s"))
    for word, unit in (
        ("celsius", Unit("°C", "temperature")),
        ("fahrenheit", Unit("°F", "temperature", 5 / 9, -160 / 9)),
        ("kelvin", Unit("K", "temperature", 1.0, -273.15)),
    ):
        for degrees in "", "deg", "degree", "degrees":
            yield from ((degrees + name, unit) for name in (unit.symbol, word))
    for unit, *others in (
        (Unit("Btu/h", "power", 0.29307107), "Btu/hr"),
        (Unit("kBtu/h", "power", 293.07107), "kBtu/hr"),
        (Unit("p.u.", "per unit"), "per unit"),
        (Unit("W/m²", "irradiance"), "W/sqm"),
        (Unit("kW/m²", "irradiance", 1e3),),
        (Unit("m/s", "speed"), "mps", "m s-1"),
        (Unit("km/h", "speed", 1 / 3.6), "kph"),
        (Unit("mph", "speed", 0.44704),),
        (Unit("kn", "speed", 1852 / 3600), "kt", "kts", "knots"),
        (Unit("%", "share"), "percent", "pct"),
        (Unit("deg", "angle"), "degree", "degrees"),
        (Unit("rad", "angle", 57.29577951308232), "radians"),
    ):
        yield from ((name, unit) for name in (unit.symbol, *others))


#: The units, by the `unit_key` of each of their spellings.
KNOWN = {unit_key(name): unit for name, unit in _spellings()}
#: What brackets may hold that says nothing of the unit.
_REMARKS = re.compile(r"|avg|average|mean|actual|measured|observed|smp|inst|value|float|double|number|\d+m")
#: A lone letter is a unit only after "in", a degree sign or a bracket, or as a whole cell. A unit after a
#: number, as in "a 2 MW plant", is that number's.
_MENTION = re.compile(
    r"(?:\bin |\bdeg(?:rees)? ?|[Uu]nits?[:=] ?|[°º\ufffd(\[]|[,;\t|](?=.(?:[,;\t|]|$)))([A-Z])\b(?![/.]\w)"
    r"|(?<!\d )\b(per.unit|[^\W\d][\w/.]+)",
    re.MULTILINE,
)
#: A note that scales the whole table.
MULTIPLIER = re.compile(
    r"(?:\bin |(?<![\w ])[x×*] ?|\s[x×] ?)(?:10+\b|thousands|millions)|'000", re.IGNORECASE
)


def unit_of(text: str) -> Unit | None:
    """Return the unit that the text spells, or None."""
    # Case is ignored, since p_mw means megawatts, but no one writes those as mW.
    if re.search(r"(?<![a-zA-Z])mW", text):
        return None
    return KNOWN.get(key := unit_key(text)) or KNOWN.get(key.removeprefix("in"))


def bracketed(heading: str) -> list[str]:
    """Return what a heading has in brackets that may be a unit."""
    texts = (part.strip() for text in UNITS.findall(heading) for part in text[1:-1].split(","))
    return [text for text in texts if not _REMARKS.fullmatch(unit_key(text))]


def mentioned(note: str) -> list[Unit]:
    """Return the units that a title or a footnote speaks of."""
    return [unit for letter, word in _MENTION.findall(note) if (unit := unit_of(letter or word))]

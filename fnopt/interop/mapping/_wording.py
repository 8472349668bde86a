"""Shows a model's names in an error, with one layer standing for all that are like it."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

from fnopt._common.tiling import Shape

_LAYER = re.compile(r"(?<![^.])[0-9]+(?![^.])|^([^0-9]*_)[0-9]+(?=\.)")
_FEWEST_FOLDED = 3  # `ln_1` and `ln_2` are no layers.
_NEAREST = 5


def rows(shapes: Mapping[str, Shape], notes: Mapping[str, str]) -> Iterator[str]:
    """A line for each name, with its shape and its note."""
    for name, others in _folded(shapes).items():
        more = f", and {others} more like it" if others else ""
        yield f"  {name!r} {shapes[name]}{notes.get(name, '')}{more}"


def nearest(pattern: str, names: Iterable[str]) -> str:
    """Quotes the few names that are most like a pattern."""
    found = difflib.get_close_matches(pattern, _folded(dict.fromkeys(names, ())), _NEAREST, 0)
    return ", ".join(map(repr, found))


def _folded(shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The names to show, and for how many others each stands."""
    families: dict[tuple[str, Shape], list[str]] = {}
    for name in sorted(shapes):
        families.setdefault((_LAYER.sub(r"\1#", name), shapes[name]), []).append(name)
    shown: dict[str, int] = {}
    for names in families.values():
        few = len(names) < _FEWEST_FOLDED
        shown |= dict.fromkeys(names, 0) if few else {names[0]: len(names) - 1}
    return shown

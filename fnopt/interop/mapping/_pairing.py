"""Works out the links from a map's rules: first by the names alone, and then by the shapes."""

import contextlib
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from fnopt._common.errors import warn
from fnopt._common.names import listing
from fnopt._common.patterns import Pattern, matches, select
from fnopt._common.tiling import Shape
from fnopt.interop.mapping._links import Link, fits, in_order
from fnopt.interop.mapping._wording import nearest

Layout: TypeAlias = Literal["same", "linear", "conv"] | Sequence[int]
Layouts: TypeAlias = Mapping[Pattern, Layout] | Callable[[str, Any], Layout | None]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Parts: TypeAlias = Mapping[str, Sequence[str] | tuple[Sequence[str], int]]
Stack: TypeAlias = Mapping[str, str | tuple[str, int | Sequence[int]]]

# What DDP, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_INDEX = r"\{\w*\}"
_NAMES_SEEN = {
    "rename": "the names as its earlier rules leave them",
    "layouts": "PyTorch's own names, before rename=",
    "fuse": "the names after rename=",
    "split": "the names after rename=",
    "stack": "the names after rename=, fuse= and split=",
}
FLAX_WEIGHTS = ("kernel", "embedding", "scale")


class Piece(NamedTuple):
    """A tensor, or one part of a split one, on its way to a parameter."""

    tensor: str
    name: str
    """What the rules so far have made of the tensor's name."""
    cut: Literal["fuse", "split", ""] = ""
    part: int = 0
    axis: int = -1
    indices: tuple[int, ...] = ()
    stack_axes: tuple[int, ...] = ()


def bare(name: str) -> str:
    """A name without what PyTorch's wrappers add to it."""
    return _WRAPPERS.sub("", name)


def pieces_of(
    tensors: Sequence[str], rename: Rename, fuse: Parts, split: Parts, stack: Stack
) -> list[Piece]:
    """Applies all the rules to the names."""
    names = _renamed(tensors, rename)
    cut: dict[str, list[Piece]] = {}
    for rule, found in itertools.chain(_fused(names, fuse), _split(names, split)):
        if cut.setdefault(found[0].tensor, found) is not found:
            raise ValueError(f"{found[0].tensor!r} matches {rule!r} and another fuse or split.")
    pieces = [p for tensor, name in names.items() for p in cut.get(tensor, [Piece(tensor, name)])]
    return _stacked(pieces, stack)


def counterpart(name: str, params: Collection[str]) -> str | None:
    """The parameter with this name, or else the one that is Flax's word for this `weight`."""
    if name in params:
        return name
    if _last(name) != "weight":
        return None
    found = [n for word in FLAX_WEIGHTS if (n := name.removesuffix("weight") + word) in params]
    if len(found) > 1:
        raise ValueError(f"{name!r} could be any of {listing(found)}. Choose with rename=.")
    return found[0] if found else None


def links_of(
    pieces: Mapping[str, list[Piece]],
    tensors: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    layouts: Layouts,
) -> dict[str, tuple[Link, ...]]:
    """Returns each tensor's links, given each parameter's pieces and shape."""
    layout_of = _layout_function(layouts, tensors)
    found: dict[str, dict[int, Link]] = {}
    for name, own in pieces.items():
        _check_places(name, own)
        plain = [_plain_link(p.tensor, tensors[p.tensor], name, shapes, layout_of) for p in own]
        try:
            joined = _join(own, plain)
        except ValueError as error:
            raise ValueError(f"{error}{_another_layout(own, plain)}") from None
        for piece, link in zip(own, joined, strict=True):
            found.setdefault(piece.tensor, {})[piece.part] = link
    return {
        tensor: _end_to_end(tensor, [link for _, link in sorted(found[tensor].items())])
        for tensor in tensors
        if tensor in found
    }


def _renamed(tensors: Sequence[str], rules: Rename) -> dict[str, str]:
    if callable(rules):
        names = {tensor: rules(tensor) for tensor in tensors}
        if wrong := [tensor for tensor, name in names.items() if not isinstance(name, str)]:
            raise ValueError(f"rename= must return a name, and did not for {listing(wrong)}.")
        return names
    names = {tensor: tensor for tensor in tensors}
    for old, new in _items("rename", rules):
        names |= {tensor: _spelled(new, hit) for tensor, hit in _hits("rename", old, [new], names)}
    return names


def _fused(names: Mapping[str, str], rules: Parts) -> Iterator[tuple[str, list[Piece]]]:
    for fused, parts, axis in _parts("fuse", rules):
        present: dict[str, set[str]] = {}
        for i, part in enumerate(parts):
            for tensor, hit in _hits("fuse", part, [fused], names):
                present.setdefault(name := _spelled(fused, hit), set()).add(part)
                yield part, [Piece(tensor, name, "fuse", i, axis)]
        for name, found in present.items():
            if absent := set(parts) - found:
                raise ValueError(f"In fuse=, {name!r} has no tensor for {listing(absent)}.")


def _split(names: Mapping[str, str], rules: Parts) -> Iterator[tuple[str, list[Piece]]]:
    for fused, parts, axis in _parts("split", rules):
        for tensor, hit in _hits("split", fused, parts, names):
            spelled = (_spelled(part, hit) for part in parts)
            yield fused, [Piece(tensor, name, "split", i, axis) for i, name in enumerate(spelled)]


def _stacked(pieces: list[Piece], rules: Stack) -> list[Piece]:
    names = {i: piece.name for i, piece in enumerate(pieces)}
    stacked: dict[int, Piece] = {}
    # A rule for layers also matches their experts, so the rule with more indices comes first.
    for old, rule in sorted(_items("stack", rules), key=lambda r: -len(re.findall(_INDEX, r[0]))):
        number = len(re.findall(_INDEX, old))
        new, axes = rule if isinstance(rule, tuple) else (rule, range(number))
        axes = (axes,) if isinstance(axes, int) else tuple(axes)
        if not number or len(axes) != number or re.search(_INDEX, str(new)):
            raise ValueError(
                f"In stack=, {old!r} needs an index, and its new name must have none, as in "
                "{'layers.{i}.*': 'layers.*'}. With (name, axes), each index needs an axis."
            )
        found: dict[str, set[int]] = {}
        for i, hit in _hits("stack", old, [new], names):
            indices = tuple(map(int, hit.groupdict().values()))
            piece = pieces[i]._replace(name=_spelled(new, hit), indices=indices, stack_axes=axes)
            if stacked.setdefault(i, piece) is piece:
                found.setdefault(piece.name, set()).add(indices[0])
        _warn_of_shifts({frozenset(own): name for name, own in found.items()})
    return [stacked.get(i, piece) for i, piece in enumerate(pieces)]


def _warn_of_shifts(name_of: Mapping[frozenset[int], str]) -> None:
    """Dense layers among those with experts give sets that are nested or apart, which is fine."""
    for a, b in itertools.combinations(name_of, 2):
        if a & b and a - b and b - a:
            warn(
                f"In stack=, {name_of[a]!r} has the indices {sorted(a)} and {name_of[b]!r} has "
                f"{sorted(b)}, so one position stands for different layers."
            )
            return


def _items(option: str, rules: Any) -> Collection[tuple[str, Any]]:
    if not isinstance(rules, Mapping) or not all(isinstance(key, str) for key in rules):
        raise TypeError(f"{option}= takes a dict with patterns as keys, but it is {rules!r:.200}.")
    return rules.items()


def _parts(option: str, rules: Parts) -> Iterator[tuple[str, Sequence[str], int]]:
    for fused, rule in _items(option, rules):
        match rule:
            case [[_, *_] as parts, int(axis)]:
                yield fused, parts, axis
            case [_, *_]:
                yield fused, rule, -1
            case _:
                raise TypeError(
                    f"In {option}=, {fused!r} needs a list of its parts, or (parts, axis)."
                )


def _hits(
    option: str, old: str, new: Sequence[str], names: Mapping[Any, str]
) -> list[tuple[Any, re.Match[str]]]:
    """Matches a pattern, whose stars the `new` ones repeat. Its indices are named groups."""
    for pattern in (old, *new):
        if not isinstance(pattern, str):
            raise TypeError(f"{option}= takes patterns, but it has {pattern!r:.200}.")
        if pattern.count("*") > old.count("*"):
            raise ValueError(f"In {option}=, {pattern!r} has more stars than {old!r}.")
    words = re.split(rf"(\*|{_INDEX})" if option == "stack" else r"(\*)", old)
    regex = re.compile(
        "".join(
            re.escape(word) if i % 2 == 0 else "(.*?)" if word == "*" else rf"(?P<i{i}>[0-9]+)"
            for i, word in enumerate(words)
        )
    )
    if hits := [(key, hit) for key, name in names.items() if (hit := regex.fullmatch(name))]:
        return hits
    raise _no_match(option, old, names.values())


def _no_match(option: str, pattern: Pattern, names: Collection[str]) -> ValueError:
    text, hint = str(pattern), ""
    if option != "stack" and re.search(_INDEX, text):
        hint = " Only stack= takes an index such as {i}. Write * here."
    elif re.search(r"[\\(^$]", text) or any(text in name for name in names):
        hint = " A pattern covers a whole name, with * for any text. It is not a regex."
    elif "lm_head" in text:
        hint = " A head that is tied to the embedding needs no rule."
    return ValueError(
        f"In {option}=, {pattern!r} matches none of {_NAMES_SEEN[option]}. "
        f"The nearest are {nearest(text, names)}.{hint}"
    )


def _spelled(pattern: str, hit: re.Match[str]) -> str:
    indices = hit.re.groupindex.values()
    stars = [text for i, text in enumerate(hit.groups(), 1) if i not in indices]
    first, *rest = pattern.split("*")
    return first + "".join(map(operator.add, stars, rest))


def _layout_function(layouts: Layouts, tensors: Mapping[str, Any]) -> Callable[[str, Any], Any]:
    if callable(layouts):
        return layouts
    if not isinstance(layouts, Mapping):
        raise TypeError(f"layouts= takes a dict or a function, but it is {layouts!r:.200}.")
    for pattern in layouts:
        if not select(pattern, tensors):
            raise _no_match("layouts", pattern, tensors)
    return lambda *named: next((x for p, x in layouts.items() if matches(p, *named)), None)


def _plain_link(
    tensor: str,
    value: Any,
    name: str,
    shapes: Mapping[str, Shape],
    layout_of: Callable[[str, Any], Any],
) -> Link:
    if not hasattr(value, "shape"):
        raise ValueError(f"{tensor!r} is {value!r:.200}, not a dense tensor.")
    shape, layout = tuple(value.shape), layout_of(tensor, value)
    # Shapes cannot settle this: a square matrix fits either way.
    if layout is None and len(shape) > 1 and _last(name) not in (_last(tensor), "embedding"):
        raise ValueError(
            f"{tensor!r} {shape} becomes {name!r} {shapes[name]}, and layouts= does not say how: "
            "'linear' for nn.Linear, 'conv' for nn.Conv2d, 'same' for GPT-2's Conv1D."
        )
    named, layout = _named_layouts(len(shape)), "same" if layout is None else layout
    axes = tuple(named.get(layout, (-1,)) if isinstance(layout, str) else layout)
    if sorted(axes) != list(range(len(shape))):
        raise ValueError(
            f"The layout {layout!r} does not suit {tensor!r}, which has {len(shape)} axes. "
            f"A layout is {listing(named)} or an order of the axes."
            + (" A vector needs none, so narrow the pattern." if len(shape) == 1 else "")
        )
    return Link(name, axes, shape, shapes[name])


def _named_layouts(ndim: int) -> dict[str, tuple[int, ...]]:
    return {"same": tuple(range(ndim)), "linear": (1, 0), "conv": (*range(2, ndim), 1, 0)}


def _check_places(name: str, pieces: list[Piece]) -> None:
    """Each place in the parameter must have exactly one piece."""
    places = Counter((p.indices, p.part if p.cut == "fuse" else 0) for p in pieces)
    if max(places.values()) > 1 or len({(p.cut, p.axis, p.stack_axes) for p in pieces}) > 1:
        tensors = listing({piece.tensor for piece in pieces})
        raise ValueError(f"{tensors} share parameters. If they are one, pass tied=.")
    grid = itertools.product(*_index_values(pieces))
    parts = {part for _, part in places}
    if absent := {at for at in grid for part in parts if (at, part) not in places}:
        raise ValueError(f"In stack=, {name!r} has no tensor for the indices {listing(absent)}.")


def _index_values(pieces: list[Piece]) -> list[list[int]]:
    return [sorted(set(column)) for column in zip(*(p.indices for p in pieces), strict=True)]


def _join(pieces: list[Piece], plain: list[Link]) -> list[Link]:
    """Places one parameter's pieces. A split one starts at 0 until its siblings are known."""
    first, name, wanted = pieces[0], plain[0].name, plain[0].jax_shape
    shapes = [in_order(link.torch_shape, link.axes) for link in plain]
    ndim, values = len(shapes[0]), _index_values(pieces)
    [axis] = _positive(first, [first.axis], ndim) if first.cut else [ndim]
    stack_axes = _positive(first, first.stack_axes, ndim + len(values))
    sizes: dict[int, Shape] = {}
    for piece, shape in zip(pieces, shapes, strict=True):
        rest = [(len(s), s[:axis], s[axis + 1 :]) for s in (shape, shapes[0])]
        if rest[0] != rest[1] or sizes.setdefault(piece.part, shape) != shape:
            raise ValueError(
                f"{first.tensor!r} and {piece.tensor!r} cannot be joined into {name!r}: with "
                f"their axes in order, they are {shapes[0]} and {shape}."
            )

    def placed(piece: Piece, link: Link, shape: Shape) -> Link:
        positions = map(list.index, values, piece.indices)
        stack = tuple(sorted(zip(stack_axes, positions, map(len, values), strict=True)))
        if piece.cut == "fuse":
            start = sum(other[axis] for part, other in sizes.items() if part < piece.part)
            total = sum(other[axis] for other in sizes.values())
            return link._replace(stack=stack, fuse=(axis, start, total))
        if piece.cut == "split":
            others = math.prod([*shape[:axis], *shape[axis + 1 :], *map(len, values)])
            return link._replace(stack=stack, split=(axis, 0, math.prod(wanted) // max(others, 1)))
        return link._replace(stack=stack)

    links = list(map(placed, pieces, plain, shapes))
    if not fits(joined := links[0].joined_shape, wanted):
        raise ValueError(
            f"{first.tensor!r} {plain[0].torch_shape} with its axes in the order {plain[0].axes} "
            + ("" if links[0].is_plain else f"is part of an array {joined}, which ")
            + f"does not fit {name!r} {wanted}."
        )
    return links


def _positive(piece: Piece, axes: Sequence[int], ndim: int) -> list[int]:
    if len({axis % ndim for axis in axes if -ndim <= axis < ndim}) < len(axes):
        raise ValueError(f"The axes {list(axes)} for {piece.tensor!r} are not among its {ndim}.")
    return [axis % ndim for axis in axes]


def _another_layout(pieces: list[Piece], plain: list[Link]) -> str:
    """Names a layout with which the pieces would fit, if there is one."""
    ndim = len(plain[0].axes)
    for layout, axes in _named_layouts(ndim).items():
        if all(len(link.axes) == len(axes) for link in plain):
            with contextlib.suppress(ValueError):
                _join(pieces, [link._replace(axes=axes) for link in plain])
                return f" It would fit with layouts={{{pieces[0].tensor!r}: {layout!r}}}."
    return ""


def _end_to_end(tensor: str, links: list[Link]) -> tuple[Link, ...]:
    """Lays the parts of a split tensor end to end, in the order of its rule."""
    if not links[0].split:
        return tuple(links)
    axis, sizes = links[0].split[0], [link.taken.sizes[links[0].split[0]] for link in links]
    if sum(sizes) != (size := links[0].torch_shape[links[0].axes[axis]]):
        raise ValueError(
            f"In split=, {tensor!r} has the size {size} on axis {axis}, but the parts that have "
            f"a parameter, {listing(link.name for link in links)}, take {sum(sizes)}."
        )
    starts = itertools.accumulate([0, *sizes])
    return tuple(x._replace(split=(axis, next(starts), x.taken.sizes[axis])) for x in links)


def _last(name: str) -> str:
    return name.rpartition(".")[2]

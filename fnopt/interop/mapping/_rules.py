"""Turns a map's rules into links: it follows the names first, and then works out the shapes."""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

from fnopt._common.errors import naming
from fnopt._common.names import Pattern, listing, matches, select
from fnopt._common.tiling import Shape
from fnopt.interop.mapping import _links
from fnopt.interop.mapping._hints import FLAX_WEIGHTS, no_match_error
from fnopt.interop.mapping._links import Link, Offset, Operation, Pad, Reorder, Scale

Layout: TypeAlias = Literal["same", "linear", "conv"] | Sequence[int]
Layouts: TypeAlias = Mapping[Pattern, Layout] | Callable[[str, Any], Layout | None]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Parts: TypeAlias = Mapping[str, Sequence[str] | tuple[Sequence[str], int]]
Stack: TypeAlias = Mapping[str, str | tuple[str, int | Sequence[int]]]
Change: TypeAlias = Offset | Scale | Reorder | Pad
Values: TypeAlias = Mapping[Pattern, Change | Sequence[Change]]

# What DDP, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_INDEX = r"\{\w*\}"


class Piece(NamedTuple):
    """A tensor, or one part of a split tensor, with what the rules say of it."""

    tensor: str
    name: str  # What the rules have made of the tensor's name.
    rule: Literal["fuse", "split", ""] = ""
    part: int = 0  # Its position in the list of that rule.
    axis: int = -1  # The axis of that rule.
    indices: tuple[int, ...] = ()  # The numbers that `stack` found in its name.
    stack_axes: tuple[int, ...] = ()


def bare(name: str) -> str:
    """Returns a name without what PyTorch's wrappers add to it."""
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
    """Returns the parameter of this name, or else the one with Flax's word for `weight`."""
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
    values: Values,
) -> dict[str, tuple[Link, ...]]:
    """Returns each tensor's links, given each parameter's pieces and shape."""
    layout_of = _layout_function(layouts, tensors)
    links: dict[Piece, Link] = {}
    for param, members in pieces.items():
        _check_places(param, members)
        for piece in members:
            tensor = tensors[piece.tensor]
            links[piece] = _transposed(piece.tensor, tensor, param, shapes[param], layout_of)
    by_tensor: dict[str, list[Piece]] = {}
    for piece in sorted(links, key=lambda piece: piece.part):
        by_tensor.setdefault(piece.tensor, []).append(piece)
    changes = _changes(values, {name: tensors[name] for name in by_tensor})
    links = _with_changes(links, changes, pieces, by_tensor)
    for parts in by_tensor.values():
        if parts[0].rule == "split":
            links |= _with_split({piece: links[piece] for piece in parts}, pieces)
    for members in pieces.values():
        links |= _with_join({piece: links[piece] for piece in members})
    return {name: tuple(links[piece] for piece in parts) for name, parts in by_tensor.items()}


def _renamed(tensors: Sequence[str], rules: Rename) -> dict[str, str]:
    if callable(rules):
        names = {tensor: rules(tensor) for tensor in tensors}
        if wrong := [tensor for tensor, name in names.items() if not isinstance(name, str)]:
            raise ValueError(f"rename= must return a name, and did not for {listing(wrong)}.")
        return names
    names = {tensor: tensor for tensor in tensors}
    for old, new in _items("rename", rules):
        names |= {key: _filled(new, hit) for key, hit in _matches("rename", old, [new], names)}
    return names


def _fused(names: Mapping[str, str], rules: Parts) -> Iterator[tuple[str, list[Piece]]]:
    for fused, parts, axis in _parts("fuse", rules):
        present: dict[str, set[str]] = {}
        for i, part in enumerate(parts):
            for tensor, hit in _matches("fuse", part, [fused], names):
                present.setdefault(name := _filled(fused, hit), set()).add(part)
                yield part, [Piece(tensor, name, "fuse", i, axis)]
        for name, found in present.items():
            if absent := set(parts) - found:
                raise ValueError(f"In fuse=, {name!r} has no tensor for {listing(absent)}.")


def _split(names: Mapping[str, str], rules: Parts) -> Iterator[tuple[str, list[Piece]]]:
    for fused, parts, axis in _parts("split", rules):
        for tensor, hit in _matches("split", fused, parts, names):
            new_names = (_filled(part, hit) for part in parts)
            yield fused, [Piece(tensor, name, "split", i, axis) for i, name in enumerate(new_names)]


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
        for i, hit in _matches("stack", old, [new], names):
            indices = tuple(map(int, hit.groupdict().values()))
            piece = pieces[i]._replace(name=_filled(new, hit), indices=indices, stack_axes=axes)
            if stacked.setdefault(i, piece) is piece:
                found.setdefault(piece.name, set()).add(indices[0])
        _check_aligned({frozenset(layers): name for name, layers in found.items()})
    return [stacked.get(i, piece) for i, piece in enumerate(pieces)]


def _check_aligned(name_of: Mapping[frozenset[int], str]) -> None:
    """Allows sets of layers that are nested or disjoint, as dense and expert layers are."""
    for a, b in itertools.combinations(name_of, 2):
        if a & b and a - b and b - a:
            raise ValueError(
                f"In stack=, {name_of[a]!r} has the indices {sorted(a)} and {name_of[b]!r} has "
                f"{sorted(b)}, so one position would stand for different layers. "
                "If the JAX model expects that, give each of them a rule of its own."
            )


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


def _matches(
    option: str, old: str, new: Sequence[str], names: Mapping[Any, str]
) -> list[tuple[Any, re.Match[str]]]:
    """Returns the names that `old` matches. A star is a group, and an index is a named group."""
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
    raise no_match_error(option, old, names.values())


def _filled(pattern: str, hit: re.Match[str]) -> str:
    """Replaces each star with the text that the corresponding star of `hit` matched."""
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
            raise no_match_error("layouts", pattern, tensors)
    return lambda *named: next((x for p, x in layouts.items() if matches(p, *named)), None)


def _transposed(tensor: str, value: Any, param: str, wanted: Shape, layout_of: Callable) -> Link:
    if not hasattr(value, "shape"):
        raise ValueError(f"{tensor!r} is {value!r:.200}, not a dense tensor.")
    shape, layout = tuple(value.shape), layout_of(tensor, value)
    # Shapes cannot settle this: a square matrix fits either way.
    if layout is None and len(shape) > 1 and _last(param) not in (_last(tensor), "embedding"):
        raise ValueError(
            f"{tensor!r} {shape} becomes {param!r} {wanted}, and layouts= does not say how: "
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
    return Link(param, shape, wanted, (_links.Transpose(axes),))


def _named_layouts(ndim: int) -> dict[str, tuple[int, ...]]:
    return {"same": tuple(range(ndim)), "linear": (1, 0), "conv": (*range(2, ndim), 1, 0)}


def _check_places(name: str, pieces: list[Piece]) -> None:
    """Each place in the parameter must have exactly one piece."""
    places = Counter((p.indices, p.part if p.rule == "fuse" else 0) for p in pieces)
    if max(places.values()) > 1 or len({(p.rule, p.axis, p.stack_axes) for p in pieces}) > 1:
        tensors = listing({piece.tensor for piece in pieces})
        raise ValueError(f"{tensors} share parameters. If they are one, pass tied=.")
    grid = itertools.product(*_index_values(pieces))
    parts = {part for _, part in places}
    if absent := {at for at in grid for part in parts if (at, part) not in places}:
        raise ValueError(f"In stack=, {name!r} has no tensor for the indices {listing(absent)}.")


def _index_values(pieces: Collection[Piece]) -> list[list[int]]:
    """Returns the numbers that occur for each index of a stack, in order."""
    return [sorted(set(column)) for column in zip(*(p.indices for p in pieces), strict=True)]


def _changes(values: Values, tensors: Mapping[str, Any]) -> dict[str, list[Change]]:
    """Returns each tensor's operations, from all the patterns that match it."""
    if not isinstance(values, Mapping):
        raise TypeError(f"values= takes a dict with patterns as keys, but it is {values!r:.200}.")
    found: dict[str, list[Change]] = {}
    for pattern, given in values.items():
        if not (names := select(pattern, tensors)):
            raise no_match_error("values", pattern, tensors)
        for change in given if isinstance(given, Sequence) else [given]:
            if not isinstance(change, Change):
                raise TypeError(f"values= takes Offset, Scale, Reorder and Pad, not {change!r}.")
            for name in names:
                ndim, dtype = len(tensors[name].shape), tensors[name].dtype
                has_axis = isinstance(change, Reorder | Pad)
                if not (-ndim <= change.axis < ndim if has_axis else "float" in str(dtype)):  # type: ignore[union-attr]
                    raise ValueError(f"{change} does not suit {name!r}: {ndim} axes of {dtype}.")
                found.setdefault(name, []).append(change)
    return found


def _with_changes(
    links: dict[Piece, Link],
    changes: Mapping[str, list[Change]],
    by_param: Mapping[str, list[Piece]],
    by_tensor: Mapping[str, list[Piece]],
) -> dict[Piece, Link]:
    """Puts the operations of `values` at the start of each link."""
    pads = Counter(name for name, steps in changes.items() for x in steps if isinstance(x, Pad))

    @functools.cache
    def growth(params: tuple[str, ...]) -> Fraction:
        """The factor by which the padded tensors of these parameters must grow to fill them."""
        tensors = {p.tensor: links[p].torch_shape for name in params for p in by_param[name]}
        padded = sum(math.prod(shape) for name, shape in tensors.items() if pads[name])
        room = sum(math.prod(links[by_param[name][0]].jax_shape) for name in params)
        return 1 + Fraction(room - sum(map(math.prod, tensors.values())), max(padded, 1))

    def resolved(tensor: str, link: Link, change: Change) -> Operation:
        if not isinstance(change, Pad):
            return change
        size = link.torch_shape[change.axis]
        padded = size * growth(tuple(links[piece].param for piece in by_tensor[tensor]))
        if padded < size or padded % 1 or pads[tensor] > 1:
            raise ValueError(
                f"One {change} cannot make {tensor!r} {link.torch_shape} fit "
                f"{link.param!r} {link.jax_shape}."
            )
        return _links.Padding(change.axis, 0, size, int(padded))

    changed = dict(links)
    for piece, link in links.items():
        first = tuple(resolved(piece.tensor, link, x) for x in changes.get(piece.tensor, ()))
        changed[piece] = link._replace(operations=first + link.operations)
        with naming(repr(piece.tensor)):
            changed[piece].shape()  # A Reorder checks its axis here.
    return changed


def _with_split(parts: dict[Piece, Link], pieces: Mapping[str, list[Piece]]) -> dict[Piece, Link]:
    """Lays one tensor's parts end to end. Each is as long as its parameter needs."""
    first = next(iter(parts))
    shape = parts[first].shape()
    [axis] = _positive(first, [first.axis], len(shape))
    links, start = {}, 0
    for piece, link in parts.items():
        others = math.prod([*shape[:axis], *shape[axis + 1 :], len(pieces[link.param])])
        size = math.prod(link.jax_shape) // max(others, 1)
        links[piece] = link.then(_links.Split(axis, start, size, shape[axis]))
        start += size
    if start != shape[axis]:
        raise ValueError(
            f"In split=, {first.tensor!r} has the size {shape[axis]} on axis {axis}, but the parts "
            f"with a parameter, {listing(x.param for x in links.values())}, take {start}."
        )
    return links


def _with_join(links: dict[Piece, Link]) -> dict[Piece, Link]:
    """Fuses and stacks one parameter's pieces, and reshapes the result to the parameter."""
    shapes, first = {piece: link.shape() for piece, link in links.items()}, next(iter(links))
    param, torch_shape, wanted, _ = links[first]
    ndim, indices, is_fused = len(torch_shape), _index_values(links), first.rule == "fuse"
    [axis] = _positive(first, [first.axis], ndim) if is_fused else [ndim]
    new_axes = _positive(first, first.stack_axes, ndim + len(indices))
    by_part: dict[int, Shape] = {}
    for piece, shape in shapes.items():
        rest = {(len(s), s[:axis], s[axis + 1 :]) for s in (shape, shapes[first])}
        if len(rest) > 1 or by_part.setdefault(piece.part, shape) != shape:
            raise ValueError(
                f"{first.tensor!r} and {piece.tensor!r} cannot be joined into {param!r}: with "
                f"their axes in order, they are {shapes[first]} and {shape}. Check layouts=."
            )
    sizes = [by_part[part][axis] for part in sorted(by_part) if is_fused]
    for piece, link in links.items():
        steps: list[Operation] = []
        if is_fused:
            steps.append(_links.Fuse(axis, sum(sizes[: piece.part]), sizes[piece.part], sum(sizes)))
        stacks = sorted(zip(new_axes, indices, piece.indices, strict=True))
        steps += [_links.Stack(at, numbers.index(i), len(numbers)) for at, numbers, i in stacks]
        links[piece] = link.then(*steps)
    if (joined := links[first].shape()) == wanted:
        return links
    # A reshape may only divide axes, so each running product of the sizes must still occur.
    old, new = ([1, *itertools.accumulate(shape, operator.mul)] for shape in (joined, wanted))
    if len(joined) >= len(wanted) or old[-1] != new[-1] or not set(old) <= set(new):
        raise ValueError(
            f"{first.tensor!r} {torch_shape} leads to an array {joined}, "
            f"which does not fit {param!r} {wanted}. Check layouts=."
        )
    return {piece: link.then(_links.Reshape(joined, wanted)) for piece, link in links.items()}


def _positive(piece: Piece, axes: Sequence[int], ndim: int) -> list[int]:
    if len({axis % ndim for axis in axes if -ndim <= axis < ndim}) < len(axes):
        raise ValueError(f"The axes {list(axes)} for {piece.tensor!r} are not among its {ndim}.")
    return [axis % ndim for axis in axes]


def _last(name: str) -> str:
    return name.rpartition(".")[2]

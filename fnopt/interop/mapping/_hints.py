"""Words a map's errors, and suggests rules for what is unmatched. No link depends on this."""

import difflib
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from fnopt._common.tiling import Shape
from fnopt.interop.mapping._links import Link

if TYPE_CHECKING:
    from fnopt.interop.mapping._rules import Piece

FLAX_WEIGHTS = ("kernel", "embedding", "scale")
_LAYER = re.compile(r"(?<![^.])[0-9]+(?![^.])|^([^0-9]*_)[0-9]+(?=\.)")
_MOST_SIBLINGS = 12
_NAMES_SEEN = {
    "rename": "the names as its earlier rules leave them",
    "layouts": "PyTorch's own names, before rename=",
    "values": "PyTorch's own names, before rename=",
    "fuse": "the names after rename=",
    "split": "the names after rename=",
    "stack": "the names after rename=, fuse= and split=",
}


def no_match_error(option: str, pattern: object, names: Collection[str]) -> ValueError:
    """Returns the error for a rule that matches no name."""
    text, hint = str(pattern), ""
    if option != "stack" and re.search(r"\{\w*\}", text):
        hint = " Only stack= takes an index such as {i}. Write * here."
    elif re.search(r"[\\(^$]", text) or any(text in name for name in names):
        hint = " A pattern covers a whole name, with * for any text. It is not a regex."
    elif "lm_head" in text:
        hint = " A head that is tied to the embedding needs no rule."
    nearest = difflib.get_close_matches(text, _folded(dict.fromkeys(names, ())), 5, 0)
    return ValueError(
        f"In {option}=, {pattern!r} matches none of {_NAMES_SEEN[option]}. "
        f"The nearest are {', '.join(map(repr, nearest))}.{hint}"
    )


def unmatched_error(
    tensors: Mapping[str, Shape],
    params: Mapping[str, Shape],
    pieces: Sequence["Piece"],
    links: Mapping[str, tuple[Link, ...]],
    has_layouts: bool,
) -> ValueError:
    """Returns the error for unmatched names. `pieces` are what the rules made of `tensors`."""
    embeddings = {n: x.torch_shape for n, (x, *_) in links.items() if x.param.endswith("embedding")}
    advice = _suggestions(
        [(piece.name, tensors[piece.tensor]) for piece in pieces],
        params,
        embeddings,
        stacked=any(piece.indices for piece in pieces),
    )
    hints = list(advice) or ["Pass rename=, fuse=, split=, stack=, tied= or ignore=."]
    if tensors and not has_layouts and any(name.endswith("kernel") for name in params):
        hints.append("Each kernel also needs its layout in layouts=.")
    lines = [" ".join(["Some names are unmatched.", *hints])]
    renamed = {p.tensor: f" -> {p.name!r}" for p in pieces if p.name != p.tensor}
    for side, shapes, notes in ("PyTorch", tensors, renamed), ("JAX", params, {}):
        lines += [f"Unmatched in {side}:"] if shapes else []
        for name, more in _folded(shapes).items():
            lines.append(f"  {name!r} {shapes[name]}{notes.get(name, '')}{more}")
    return ValueError("\n".join(lines))


def _folded(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """Returns the names to show, each with a note if it stands for other layers too."""
    families: dict[tuple[str, Shape], list[str]] = {}
    for name in sorted(shapes):
        families.setdefault((_LAYER.sub(r"\1#", name), shapes[name]), []).append(name)
    shown: dict[str, str] = {}
    for names in families.values():
        more = f", and {len(names) - 1} more like it"
        # A pair such as `ln_1` and `ln_2` is not a sequence of layers.
        shown |= {names[0]: more} if len(names) > 2 else dict.fromkeys(names, "")
    return shown


def _suggestions(
    tensors: Sequence[tuple[str, Shape]],
    params: Mapping[str, Shape],
    embeddings: Mapping[str, Shape],
    *,
    stacked: bool,
) -> Iterator[str]:
    """Yields advice on how to match `tensors` with `params`, which are both unmatched.

    `embeddings` has the tensors that a head could be tied to. `stacked` says that some names
    come from `stack`, after which `rename` cannot change them.
    """
    # Both sides are reduced to their sizes by name, with PyTorch's word for a weight.
    in_torch: dict[str, int] = Counter()
    for name, shape in tensors:  # Tensors that are fused or stacked already share a name.
        in_torch[name] += math.prod(shape)
    flax_word = rf"(?<![^.])({'|'.join(FLAX_WEIGHTS)})$"
    in_jax = {re.sub(flax_word, "weight", name): math.prod(shape) for name, shape in params.items()}
    options: dict[str, dict[str, object]] = {"rename": {}, "stack": {}}
    if prefixes := _prefixes(in_torch, in_jax):
        old, new = prefixes
        if stacked:
            yield f"The rules lead to '{old}*', where JAX has '{new}*'."
        else:
            options["rename"][f"{old}*"] = f"{new}*"
        in_torch = {new + n[len(old) :] if n.startswith(old) else n: x for n, x in in_torch.items()}

    # From here on, names and sizes are those that the suggestions so far would give.
    scopes = {name[: dot.end()] for name in in_jax for dot in re.finditer(r"\.", name)}
    renamed: Counter[str] = Counter()
    for name, size in in_torch.items():
        if name not in in_jax and (hit := re.fullmatch(r"(.*?)\.([0-9]+)\.(.*)", name)):
            scope, index, rest = hit.groups()
            if f"{scope}_{index}." in scopes:
                options["rename"][f"{scope}.*"], name = f"{scope}_*", f"{scope}_{index}.{rest}"
            elif f"{scope}." in scopes and f"{scope}.{index}." not in scopes:
                experts = re.match(r"(.*?)\.[0-9]+\.", rest)
                old = f"{scope}.{{i}}.{experts[1]}.{{j}}.*" if experts else f"{scope}.{{i}}.*"
                name = _unnumbered(name)
                options["stack"][old] = re.sub(r"\{\w\}\.", "", old)
        renamed[name] += size
    # What still has no counterpart may be the parts of a fused module on the other side.
    only_torch = {name: size for name, size in renamed.items() if name not in in_jax}
    only_jax = {name: size for name, size in in_jax.items() if name not in renamed}
    options["fuse"] = dict(_fusions(only_jax, only_torch))
    options["split"] = dict(_fusions(only_torch, only_jax))
    options["tied"] = {
        name: twin
        for name, shape in tensors
        for twin, same in embeddings.items()
        if shape == same and "head" in name
    }
    if found := [f"{option}={rules!r}" for option, rules in options.items() if rules]:
        unsure = ", and check the order of the parts" if options["fuse"] or options["split"] else ""
        yield f"Try adding {', '.join(found)}{unsure}."
    for name, shape in () if tensors else params.items():
        for twin, same in embeddings.items():
            if sorted(shape) == sorted(same) and "head" in name:
                yield f"If PyTorch ties its head to {twin!r}, do so in JAX, and drop {name!r}."


def _unnumbered(name: str) -> str:
    return re.sub(r"[._][0-9]+(?=\.)", "", name)


def _prefixes(in_torch: Mapping[str, int], in_jax: Mapping[str, int]) -> tuple[str, str] | None:
    """Returns the change of prefix that makes the most names agree, if any change helps."""

    def cuts(name: str) -> Iterator[tuple[str, str]]:
        words = name.split(".")
        for i in range(min(3, max(1, len(words) - 1))):
            # Partial names count too: a fused module shares only its parents' names.
            for end in range(i + 1, len(words) + 1):
                yield "".join(f"{word}." for word in words[:i]), ".".join(words[i:end])

    known: dict[str, list[str]] = {}
    for prefix, rest in sorted({cut for name in in_jax for cut in cuts(_unnumbered(name))}):
        known.setdefault(rest, []).append(prefix)
    votes = Counter(
        (old, new)
        for name in sorted(set(map(_unnumbered, in_torch)))
        for old, rest in cuts(name)
        for new in known.get(rest, ())
    )
    best = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=("", ""))
    return best if any(best) else None


def _fusions(wholes: Mapping[str, int], parts: Mapping[str, int]) -> Iterator[tuple[str, list]]:
    """Finds sibling modules whose sizes add up to that of a module on the other side."""
    siblings: dict[tuple[str, ...], dict[str, int]] = {}
    for name, size in parts.items():
        *scope, module, last = ["", *name.split(".")]
        siblings.setdefault((*scope, last), {})[module] = size
    for name, size in wholes.items():
        *scope, module, last = ["", *name.split(".")]
        sizes = dict(itertools.islice(siblings.get((*scope, last), {}).items(), _MOST_SIBLINGS))
        subsets = (subset for n in (2, 3, 4) for subset in itertools.combinations(sizes, n))
        if chosen := next((s for s in subsets if sum(sizes[m] for m in s) == size), None):
            # Names such as "qkv" and "gate_up" tell the order, and attention has a usual one.
            spelled = module if all(m[0] in module for m in chosen) else "qkv"
            order = sorted(chosen, key=lambda m: spelled.find(m[0]))
            star = "*." if len(scope) > 1 else ""
            yield f"{star}{module}.{last}", [f"{star}{m}.{last}" for m in order]

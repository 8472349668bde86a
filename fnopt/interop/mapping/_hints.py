"""Suggests the options that would match what a map left unmatched. It only ever advises."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fnopt._common.tiling import Shape
from fnopt.interop.mapping._pairing import FLAX_WEIGHTS

_MOST_SIBLINGS = 12


def advice(
    tensors: Sequence[tuple[str, Shape]],
    params: Mapping[str, Shape],
    embeddings: Mapping[str, Shape],
    *,
    stacked: bool,
) -> Iterator[str]:
    """Takes the unmatched on both sides, and the tensors that did become an `embedding`.

    `stacked` says that some of those names come from `stack`, which no `rename` can follow.
    """
    ours: dict[str, int] = Counter()
    for name, shape in tensors:  # Those that are already joined share a name.
        ours[name] += math.prod(shape)
    theirs = {_as_torch(name): math.prod(shape) for name, shape in params.items()}
    options: dict[str, dict[str, object]] = {"rename": {}, "stack": {}}
    if prefixes := _prefixes(ours, theirs):
        old, new = prefixes
        if stacked:
            yield f"The rules lead to '{old}*', where JAX has '{new}*'."
        else:
            options["rename"][f"{old}*"] = f"{new}*"
        ours = {new + n[len(old) :] if n.startswith(old) else n: x for n, x in ours.items()}

    # From here on, names and sizes are those that the suggestions so far would give.
    scopes = {name[: dot.end()] for name in theirs for dot in re.finditer(r"\.", name)}
    left: Counter[str] = Counter()
    for name, size in ours.items():
        if name not in theirs and (hit := re.fullmatch(r"(.*?)\.([0-9]+)\.(.*)", name)):
            scope, index, rest = hit.groups()
            if f"{scope}_{index}." in scopes:
                options["rename"][f"{scope}.*"], name = f"{scope}_*", f"{scope}_{index}.{rest}"
            elif f"{scope}." in scopes and f"{scope}.{index}." not in scopes:
                old, name = _stack_rule(scope, rest), _unnumbered(name)
                options["stack"][old] = re.sub(r"\{\w\}\.", "", old)
        left[name] += size
    both = left.keys() & theirs.keys()
    ours, theirs = ({n: x for n, x in side.items() if n not in both} for side in (left, theirs))
    options |= {"fuse": dict(_sums(theirs, ours)), "split": dict(_sums(ours, theirs))}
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


def _as_torch(name: str) -> str:
    return re.sub(rf"(?<![^.])({'|'.join(FLAX_WEIGHTS)})$", "weight", name)


def _unnumbered(name: str) -> str:
    return re.sub(r"[._][0-9]+(?=\.)", "", name)


def _prefixes(ours: Mapping[str, int], theirs: Mapping[str, int]) -> tuple[str, str] | None:
    """The change of prefix after which most names agree, if any is better than none."""

    def cuts(name: str) -> Iterator[tuple[str, str]]:
        words = name.split(".")
        for i in range(min(3, max(1, len(words) - 1))):
            # Each scope counts too, since a fused module has no name in common but its scopes.
            for end in range(i + 1, len(words) + 1):
                yield "".join(f"{word}." for word in words[:i]), ".".join(words[i:end])

    known: dict[str, list[str]] = {}
    for prefix, rest in sorted({cut for name in theirs for cut in cuts(_unnumbered(name))}):
        known.setdefault(rest, []).append(prefix)
    votes = Counter(
        (old, new)
        for name in sorted(set(map(_unnumbered, ours)))
        for old, rest in cuts(name)
        for new in known.get(rest, ())
    )
    best = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=("", ""))
    return best if any(best) else None


def _stack_rule(scope: str, rest: str) -> str:
    experts = re.match(r"(.*?)\.[0-9]+\.", rest)
    return f"{scope}.{{i}}.{experts[1]}.{{j}}.*" if experts else f"{scope}.{{i}}.*"


def _sums(wholes: Mapping[str, int], parts: Mapping[str, int]) -> Iterator[tuple[str, list[str]]]:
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

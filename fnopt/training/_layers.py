"""`scan_layers`, and how a traced loss is cut there: before it, one layer, and after it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from fnopt._common.names import PyTree, flatten, listing

Carry = TypeVar("Carry")

_SCOPE = "fnopt.scan_layers"  # `cut` finds the scan in a traced loss by this name.


def scan_layers(f: Callable[[Carry, PyTree], Carry], carry: Carry, layers: PyTree) -> Carry:
    """Runs `carry = f(carry, layer)` for each layer, and returns the last `carry`.

    Each layer is computed again in the backward pass, as under `jax.checkpoint`. So weights
    that `f` gathers are freed after the layer, and are gathered again for its gradient.

    Args:
        f: One layer. It must return `carry` with the same shapes and dtypes. It must not change
            `layer` in place.
        carry: The first layer's input, an array or a tree of them.
        layers: A tree or a module whose arrays all have a leading axis of layers. Other
            leaves, such as an Equinox module's functions, are the same for every layer.

    Example:
        >>> import jax.numpy as jnp
        >>> int(scan_layers(lambda x, layer: x * layer["w"], 1, {"w": jnp.array([2, 3, 4])}))
        24
    """
    leaves, structure = jax.tree.flatten(layers)
    stacks = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    lengths = {stack.shape[:1] for stack in stacks.values()}
    if len(lengths) != 1 or () in lengths:
        arrays = {name: x for name, x in flatten(layers).items() if hasattr(x, "shape")}
        examples = {x.shape[:1]: f"{name!r} of shape {x.shape}" for name, x in arrays.items()}
        raise ValueError(
            "scan_layers needs arrays that all have a leading axis of layers, but it got "
            f"{' and '.join(examples.values()) or 'no array'}. To stack a list of layers, use "
            "jax.tree.map(lambda *x: jnp.stack(x), *layers)."
        )

    def body(carry: Carry, rows: dict[int, Array]) -> tuple[Carry, None]:
        layer = jax.tree.unflatten(structure, [rows.get(i, x) for i, x in enumerate(leaves)])
        before, carry = jax.tree.leaves(layer), f(carry, layer)
        if any(old is not new for old, new in zip(before, jax.tree.leaves(layer), strict=False)):
            raise ValueError(
                "A layer changed its own state, as nnx.Dropout and nnx.BatchNorm do in training, "
                "and scan_layers cannot keep that. Use nnx.scan with nnx.remat, or scan over "
                "(layers, keys) and call each layer with rngs=nnx.Rngs(key)."
            )
        return carry, None

    with jax.named_scope(_SCOPE):
        # The loop already keeps XLA from merging the two computations of a layer.
        return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), carry, stacks)[0]


class Operands(NamedTuple):
    """The inputs of the scan."""

    shared: list[Array]  # What the layer function closes over.
    carry: list[Array]
    stacks: list[Array]


class Pieces(NamedTuple):
    """A function, cut at its scan. Residuals are values from before it that are needed after it."""

    before: Callable[[list[Array]], tuple[Operands, list[Array]]]  # Also the residuals.
    layer: Callable[[Operands], list[Array]]  # With one row of each stack, gives the next carry.
    after: Callable[[list[Array], list[Array]], list[Array]]  # Takes the carry and the residuals.
    positions: dict[str, int]  # Where each named input is among `Operands.stacks`.


def cut(traced: ClosedJaxpr, stacked: Mapping[str, int]) -> Pieces:
    """Cuts at the one scan that reads the inputs `stacked`, which are given by name and index.

    Raises if anything else reads one of them.
    """
    jaxpr = traced.jaxpr
    names = {jaxpr.invars[index]: name for name, index in stacked.items()}
    consts = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    equations, results = _inline(jaxpr.eqns, jaxpr.outvars, names, consts)
    at = _find_scan(equations, results, names)
    scan, head, tail = equations[at], equations[:at], equations[at + 1 :]
    body = scan.params["jaxpr"]
    stacks_start = len(scan.invars) - _count_stacks(scan)
    carry_start = stacks_start - len(scan.outvars)

    read_later = [*results, *(x for eqn in tail for x in eqn.invars)]
    needed = {x for x in read_later if not isinstance(x, Literal)}
    defined = [*jaxpr.invars, *(x for eqn in head for x in eqn.outvars)]
    residuals = [x for x in defined if x in needed]

    def evaluate(eqns: list, inputs: Sequence, outputs: Sequence, values: Sequence) -> list[Array]:
        info = jaxpr.debug_info.with_unknown_names()
        piece = jaxpr.replace(
            constvars=[], invars=[*consts, *inputs], outvars=outputs, eqns=eqns, debug_info=info
        )
        return jax.core.eval_jaxpr(piece, [], *consts.values(), *values)

    def before(inputs: list[Array]) -> tuple[Operands, list[Array]]:
        out = evaluate(head, jaxpr.invars, [*scan.invars, *residuals], inputs)
        shared, carry = out[:carry_start], out[carry_start:stacks_start]
        return Operands(shared, carry, out[stacks_start : len(scan.invars)]), out[
            len(scan.invars) :
        ]

    def layer(x: Operands) -> list[Array]:
        return jax.core.eval_jaxpr(body.jaxpr, body.consts, *x.shared, *x.carry, *x.stacks)

    def after(carry: list[Array], values: list[Array]) -> list[Array]:
        return evaluate(tail, [*scan.outvars, *residuals], results, [*carry, *values])

    rows = enumerate(scan.invars[stacks_start:])
    return Pieces(before, layer, after, {names[x]: i for i, x in rows if _is_in(x, names)})


def _inline(
    equations: Sequence[JaxprEqn], results: Sequence, names: Mapping[Var, str], consts: dict
) -> tuple[list[JaxprEqn], list]:
    """Replaces each `jit` that is given a stack with its body, whose constants join `consts`."""
    for at, eqn in enumerate(equations):
        if eqn.primitive.name == "jit" and any(_is_in(x, names) for x in eqn.invars):
            called = eqn.params["jaxpr"]
            consts.update(zip(called.jaxpr.constvars, called.consts, strict=True))
            arguments = dict(zip(called.jaxpr.invars, eqn.invars, strict=True))
            # A function that is called twice has one jaxpr, so each copy gets new variables.
            arguments |= {x: Var(x.aval) for inner in called.jaxpr.eqns for x in inner.outvars}
            body, outputs = _rename(called.jaxpr.eqns, called.jaxpr.outvars, arguments)
            returned = dict(zip(eqn.outvars, outputs, strict=True))
            rest, results = _rename(equations[at + 1 :], results, returned)
            return _inline([*equations[:at], *body, *rest], results, names, consts)
    return list(equations), list(results)


def _rename(
    equations: Sequence[JaxprEqn], results: Sequence, new: Mapping[Var, Any]
) -> tuple[list[JaxprEqn], list]:
    def renamed(atoms: Sequence) -> list:
        return [new[x] if _is_in(x, new) else x for x in atoms]

    copies = [e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)) for e in equations]
    return copies, renamed(results)


def _find_scan(equations: Sequence[JaxprEqn], results: Sequence, names: Mapping[Any, str]) -> int:
    """The index of the scan, having checked that the stacks go there and nowhere else."""
    scans, misuses = [], {names[x]: "returns" for x in results if _is_in(x, names)}
    for at, eqn in enumerate(equations):
        used = [x for x in eqn.invars if _is_in(x, names)]
        if used and eqn.primitive.name == "scan" and _SCOPE in str(eqn.source_info.name_stack):
            scans.append(at)
            rows = [x for x in eqn.invars[-_count_stacks(eqn) :] if _is_in(x, names)]
            misuses |= {names[x]: "scans and also reads" for x in used if used.count(x) > 1}
            misuses |= {names[x]: "closes a layer over" for x in used if x not in rows}
        else:
            misuses |= {names[x]: f"applies `{eqn.primitive.name}` to" for x in used}
    if misuses:
        name, how = next(iter(misuses.items()))
        problem = f"the loss {how} {name!r}"
    elif len(scans) != 1:
        problem = f"the loss scans {listing(names.values(), 3)} {len(scans)} times"
    else:
        return scans[0]
    raise ValueError(
        "step_in_backward needs the stacked layers to go to one call of fnopt.scan_layers, "
        f"unchanged, and nowhere else. But {problem}. Cast or gather a layer's weights inside the "
        "layer function, and keep the call out of jax.checkpoint, loops and fnopt.accumulate."
    )


def _count_stacks(scan: JaxprEqn) -> int:
    """The scanned operands are those of which the body sees one axis fewer."""
    pairs = zip(scan.invars, scan.params["jaxpr"].in_avals, strict=True)
    return sum(outer.aval.ndim > inner.ndim for outer, inner in pairs)  # type: ignore[attr-defined]


def _is_in(atom: Any, variables: Mapping[Var, Any]) -> bool:
    return not isinstance(atom, Literal) and atom in variables  # A literal cannot be hashed.

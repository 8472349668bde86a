"""Cuts a traced function into three at its `scan_layers`: before it, one layer, and after it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from fnopt._common.names import listing
from fnopt.training._layers import SCOPE


class Operands(NamedTuple):
    """The inputs of the scan."""

    shared: list[Array]  # What the layer function closes over.
    carry: list[Array]
    stacks: list[Array]


class Pieces(NamedTuple):
    """The residuals are the values from before the scan that are needed after it."""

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

    needed = {x for eqn in tail for x in _variables(eqn.invars)} | {*_variables(results)}
    residuals = [
        x for x in (*jaxpr.invars, *(y for eqn in head for y in eqn.outvars)) if x in needed
    ]

    def evaluate(eqns: list, inputs: Sequence, outputs: Sequence, values: Sequence) -> list[Array]:
        info = jaxpr.debug_info.with_unknown_names()
        piece = jaxpr.replace(
            constvars=[], invars=[*consts, *inputs], outvars=outputs, eqns=eqns, debug_info=info
        )
        return jax.core.eval_jaxpr(piece, [], *consts.values(), *values)

    def before(inputs: list[Array]) -> tuple[Operands, list[Array]]:
        out, end = (
            evaluate(head, jaxpr.invars, [*scan.invars, *residuals], inputs),
            len(scan.invars),
        )
        return Operands(
            out[:carry_start], out[carry_start:stacks_start], out[stacks_start:end]
        ), out[end:]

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
        if used and eqn.primitive.name == "scan" and SCOPE in str(eqn.source_info.name_stack):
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


def _variables(atoms: Sequence) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def _is_in(atom: Any, variables: Mapping[Var, Any]) -> bool:
    return not isinstance(atom, Literal) and atom in variables  # A literal cannot be hashed.

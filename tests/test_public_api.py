"""Holds the public API to its record, public_api.txt, so that no change to it passes unseen.

`python -m tests.test_public_api` prints today's.
"""

import argparse
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fnopt
from fnopt.cli import make_parser
from fnopt.interop.runs._run import Run
from fnopt.optim import Metrics

HERE = Path(__file__).parent
RECORD = (HERE / "public_api.txt").read_text().splitlines()
PROTOCOL = r"\.(tree_\w+|to_jax|to_torch)\("  # Methods that JAX or fnopt calls, and no user.
MODULES = ["", ".tree", ".flax", ".sharding", ".checkpoint", ".checkpoint.orbax", ".interop"]


def signature(function):
    """Such as `(a, *, b=1)`."""
    if inspect.isclass(function):
        function = vars(function).get("__init__", function)  # NNX's metaclass hides it.
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(prefix, cls, instance=None):
    """What fnopt's own class declares, and the attributes of an instance."""
    for name in sorted({*vars(cls), *getattr(instance, "__dict__", ())}):
        if not name.startswith("_"):
            member = getattr(cls, name, None)
            yield f"{prefix}.{name}{signature(member) if callable(member) else ''}"


def python_api():
    for suffix in MODULES:
        module = importlib.import_module(f"fnopt{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value):
                yield path + signature(value)
            if inspect.isclass(value):
                yield from members(path, value)
    params, tx = {"w": jax.numpy.ones(1)}, fnopt.adamw()
    plan = fnopt.sharding.plan(params, jax.sharding.Mesh(jax.devices(), "x"))
    mapping = fnopt.interop.ParamMap(params, params)
    for prefix, x in {
        "tx": tx,
        "chain": fnopt.chain(tx),
        "plan": plan,
        "unit": plan.units[0],
    }.items():
        yield from members(prefix, type(x), x)
    yield from members("metrics", Metrics)
    yield from members("run", Run)
    yield from (f"tx.{name}{signature(getattr(tx, name))}" for name in ("init", "update"))
    yield from members("fnopt.NamedOptimizer", object, fnopt.NamedOptimizer(params))
    yield from members("fnopt.interop.ParamMap", object, mapping)


def command_line(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_line(command)
        elif action.dest != "help":
            for choice in action.choices or [""]:
                yield " ".join(
                    (parser.prog, *(action.option_strings or [action.dest.upper()]), choice)
                ).strip()


@pytest.fixture(scope="module")
def current():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    return [*python_api(), *command_line(make_parser())]


def test_everything_public_is_recorded(current):
    assert sorted(current) == sorted(RECORD)


def test_the_reference_has_every_signature():
    reference = (HERE.parent / "docs/api.md").read_text("utf-8")
    calls = [line for line in RECORD if "(" in line and not re.search(PROTOCOL, line)]
    assert not [line for line in calls if re.search(r"\w+\(.*", line)[0] not in reference]


def test_importing_fnopt_loads_nothing_heavy():
    code = "import sys, fnopt; print(*{'flax', 'orbax', 'torch'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_no_module_reaches_into_another_librarys_internals():
    sources = Path(fnopt.__file__).parent.rglob("*.py")
    assert not [path for path in sources if re.search(r"(import|from) \S+\._src", path.read_text())]


if __name__ == "__main__":
    print(*python_api(), *command_line(make_parser()), sep="\n")

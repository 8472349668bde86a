"""Opens training state that earlier releases pickled.

The first release's pickles name classes in private modules that have since gone. Each such module
is made here on demand. Its names lead to today's classes, or to stand-ins that turn into today's
objects as they are unpickled.
"""

import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

import fnopt

_HERE = f"{__name__}:"
_METHODS = {"_Init": _HERE + "Init", "_Update": _HERE + "Update"}
# A rule held its two functions. Only its name is read today.
_UNUSED = dict.fromkeys(("_accumulate", "_descend"), "builtins:object")
# By old module and old name, where to find it today.
MOVED = {
    "fnopt.flax._train_state": {"TrainState": "fnopt.flax:TrainState"},
    "fnopt.interop._links": {"Link": _HERE + "Fields"},
    "fnopt.interop._param_map": {"ParamMap": _HERE + "ParamMap"},
    "fnopt.optim._adamax": {"AdamaxState": "fnopt:AdamaxState", **_UNUSED},
    "fnopt.optim._adamw": {"AdamWState": "fnopt:AdamWState", **_UNUSED},
    "fnopt.optim._rule": {"Rule": _HERE + "Fields"},
    "fnopt.optim._settings": {"Settings": _HERE + "Settings", "Layout": _HERE + "Fields"},
    "fnopt.optim._state": {"Progress": _HERE + "Fields"},
    "fnopt.optim._transform": {"Transform": "fnopt.optim.transforms:Transform", **_METHODS},
    "fnopt.optim._chain": {"Chain": "fnopt.optim.transforms:Chain", **_METHODS},
    "fnopt.optim._groups": {"Group": "fnopt:Group", "Exactly": "fnopt.optim.groups:NameSet"},
    "fnopt.optim._named": {"NamedOptimizer": _HERE + "NamedOptimizer"},
}


def pickled_factory(name: str) -> Callable:
    """What `fnopt.optim.adamw` and its kin mean in a pickle.

    Such a pickle is a call with every hyperparameter, from when the default was to round to
    nearest. Today's pickles name `fnopt.adamw`.
    """
    from fnopt.optim.rules import RULES

    if name not in RULES:
        raise AttributeError(f"module 'fnopt.optim' has no attribute {name!r}")

    def factory(*args: Any, **keywords: Any) -> Any:
        if keywords.keys() >= RULES[name].hyperparameters.keys():
            keywords.setdefault("rounding", "nearest")
        return getattr(fnopt, name)(*args, **keywords)

    return factory


class _Importer:
    """Comes last among Python's finders, so it is asked only for what no other has found."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in MOVED[module.__name__].items():
            setattr(module, name, pkgutil.resolve_name(place))


def register() -> None:
    sys.meta_path.append(_Importer())


class Fields(tuple):
    """A NamedTuple of which only the values matter."""

    def __new__(cls, *values: object) -> Self:
        return super().__new__(cls, values)


class Settings:
    def transform(self) -> Any:
        arguments = dict(vars(self))
        function, defaults = getattr(fnopt, arguments.pop("rule")[0]), arguments.pop("defaults")
        return function(**dict(defaults), **arguments)


class Init:
    """The `init` of a transform or of a chain."""

    position = 0

    def __setstate__(self, old: dict[str, Any]) -> None:
        tx = fnopt.chain(*old["members"]) if "members" in old else old["settings"].transform()
        vars(self).update(vars(tx[self.position]))
        self.__class__ = type(tx[self.position])


class Update(Init):
    position = 1


class NamedOptimizer:
    def __setstate__(self, old: dict[str, Any]) -> None:
        base, params, (count, steps, packs) = (
            old.pop(f"_{k}") for k in ("base", "params", "progress")
        )
        step_of = dict(zip(old.pop("_group_of"), steps.tolist(), strict=False))
        slots, entries = base.rule[1]._fields[2:], {}
        for names, moments in packs.items():
            each = zip(*moments, strict=True) if len(names) > 1 else [moments]
            for name, arrays in zip(names, each, strict=True):
                entries[name] = {"step": step_of[name], **dict(zip(slots, arrays, strict=False))}
        del old["_layout"], old["_names"]
        pickled = {"optimizer": (base.transform(), {}), "params": params}
        self.__class__ = fnopt.NamedOptimizer  # type: ignore[assignment]
        self.__setstate__(old | {"_pickled": pickled | {"saved": (entries, [], int(count))}})


class ParamMap:
    def __setstate__(self, old: dict[str, Any]) -> None:
        links = {tensor: [tuple(link)] for tensor, link in old["_links"].items()}
        unmatched = old["unmatched_torch"], old["unmatched_jax"]
        self.__class__ = fnopt.interop.ParamMap  # type: ignore[assignment]
        self.__setstate__({"links": links, "names": old["_names"], "unmatched": unmatched})

"""An optimizer's state dict under PyTorch's `flatten_optimizer_state_dict`.

Its keys are "state.<name>.<field>" and "param_groups.<name>.<setting>".
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnopt.interop.formats._trees import is_array


def is_flattened(node: Any) -> bool:
    """Whether `node` is such a state dict."""
    if not isinstance(node, Mapping):
        return False
    sections = {str(key).partition(".")[:2] for key in node}
    return sections - {("state", ".")} == {("param_groups", ".")}


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the usual form, in which parameters with equal settings are a group."""
    sections: dict[str, Any] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        sections[section].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in sections["param_groups"].items():
        values = {k: np.asarray(v).tolist() if is_array(v) else v for k, v in settings.items()}
        groups.setdefault(repr(values), {**settings, "params": []})["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Reverses `nest`."""
    settings = {name: group for group in nested["param_groups"] for name in group["params"]}
    return {
        f"{section}.{name}.{field}": value
        for section, entries in (("state", nested["state"]), ("param_groups", settings))
        for name, entry in entries.items()
        for field, value in entry.items()
        if field != "params"
    }

"""Shows an optimizer as a table, with a row for each group."""

from collections.abc import Iterable, Mapping
from typing import Any

from fnopt._common.names import listing
from fnopt._common.patterns import Pattern
from fnopt._common.tables import Table
from fnopt.optim._groups import Exactly
from fnopt.optim._settings import Settings


def table(settings: Settings) -> Table:
    """The groups in their order, and then the defaults unless the groups list every name."""
    keys = settings.rule.hyperparameters

    def row(label: str, values: Mapping[str, Any] | None) -> tuple[Any, ...]:
        if values is None:
            return label, "frozen", *[""] * (len(keys) - 1)
        return label, *("schedule" if callable(values[key]) else values[key] for key in keys)

    *own, defaults = settings.resolve()
    rows = [
        row(_label(group.patterns), None if group.frozen else values)
        for group, values in zip(settings.groups, own, strict=True)
        if group.patterns != (Exactly(),)
    ]
    if not settings.groups or not isinstance(settings.groups[0].patterns[0], Exactly):
        rows.append(row("(all others)" if rows else "(all)", defaults))
    shared = (f"{key}={value}" for key, value in settings.shared().items())
    return Table(", ".join((settings.rule.name, *shared)), ("parameters", *keys), rows)


def _label(patterns: Iterable[Pattern]) -> str:
    def spelled(pattern: Pattern) -> str:
        if isinstance(pattern, Exactly):
            return listing(pattern, most=3)
        return repr(pattern) if isinstance(pattern, str) else "(a predicate)"

    return ", ".join(map(spelled, patterns))

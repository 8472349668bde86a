"""Lists the steps of a run, for `fnopt inspect`."""

import json
import math
from typing import Any

from fnopt._common.errors import DamageError
from fnopt._common.tables import printable
from fnopt.checkpoint.run import Run, Step
from fnopt.cli._output import count


def print_steps(title: str, run: Run, *, as_json: bool) -> None:
    """Prints each step's state and metrics. It reads no array data."""
    records = run.retrying(lambda numbers: _records(run, numbers)) or {}
    if as_json:
        print(json.dumps(records, indent=2))
        return
    print(printable(title))
    width = len(str(max(records, default=0)))
    for number, record in records.items():
        metrics = [f"{name}={float(value):.6g}" for name, value in record["metrics"].items()]
        state = f"{record['state']}: {record['cause']}" if "cause" in record else record["state"]
        print(printable("  ".join(["", f"{number:>{width}}", state, *metrics])))
    print(count(sum(record["state"] != "unfinished" for record in records.values()), "step"))


def _records(run: Run, numbers: list[int]) -> dict[int, dict[str, Any]]:
    records: dict[int, dict[str, Any]] = {}
    left_behind: dict[tuple[int, int], int] = {}
    for number in sorted(numbers):
        try:
            step = run.inspect(number)
        except DamageError as error:
            records[number] = {"state": "damaged", "cause": str(error), "metrics": {}}
            continue
        if step:
            records[number] = _record(step, left_behind.get((number, step.identity)))
            left_behind |= dict.fromkeys(step.behind.items(), number)
        elif run.condition(number) == "unfinished":
            records[number] = {"state": "unfinished", "metrics": {}}
    return records


def _record(step: Step, left_behind_by: int | None) -> dict[str, Any]:
    # JSON has no NaN or infinity.
    metrics = {name: x if math.isfinite(x) else str(x) for name, x in step.metrics.items()}
    if left_behind_by is None:
        return {"state": "saved", "metrics": metrics}
    cause = f"step {left_behind_by} was saved after it"
    return {"state": "left behind", "cause": cause, "metrics": metrics}

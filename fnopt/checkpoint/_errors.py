"""Gives errors one form: the checkpoint, then each entry with its cause."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorstore as ts


class DamageError(ValueError):
    """A checkpoint is there, and is no longer what was saved."""


def raise_all(problems: Sequence[str]) -> None:
    """Raises one error for all the problems, if there are any."""
    if len(problems) > 1:
        raise ValueError("\n  ".join([f"{len(problems)} problems:", *problems]))
    if problems:
        raise ValueError(problems[0])


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Starts the message of any error of bad input with `subject`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{subject}: {error.strerror}", error.filename) from error


def wait(future: ts.Future) -> Any:
    """Returns the result of a TensorStore operation, or raises its error in short."""
    try:
        return future.result()
    except ValueError as error:
        raise from_tensorstore(error) from error


def from_tensorstore(error: ValueError) -> ValueError | OSError:
    """Shortens an error of TensorStore, which reports even a full disk as a `ValueError`."""
    text = str(error)
    if code := re.search(r"os_error_code='(\d+)'", text):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if short := re.search(r'local file "(.*?)": Requested byte range', text):
        return ValueError(f"{short[1]} is truncated.")
    cause = re.sub(r"^[A-Z_]+: ", "", text.partition(" [source locations")[0])
    return ValueError(cause.partition(" [tensorstore_spec")[0])

"""Gives errors one form: what was being done, then each part of it with its cause."""

import contextlib
import inspect
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence

# What Python raises where a file holds another type of value than its format calls for.
_MALFORMED = (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_BAD_ZIP = (zipfile.BadZipFile, NotImplementedError)


class DamageError(ValueError):
    """A checkpoint is there, and is no longer what was saved."""

    problems: Sequence[str] = ()  # Each of them, where a check went on past the first.


class NotSyncedError(OSError):
    """A result is in place, but may not outlast a power cut. The message names it."""


def warn(text: str) -> None:
    """Warns in the name of the first caller outside fnopt, however deep the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("fnopt."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def raise_all(problems: Sequence[str], kind: type[ValueError] = ValueError) -> None:
    """Raises one error for all the problems, if there are any."""
    if problems:
        count = [f"{len(problems)} problems:"] if len(problems) > 1 else []
        error = kind("\n  ".join([*count, *problems]))
        if isinstance(error, DamageError):
            error.problems = problems
        raise error


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Starts the message of any error of bad input with `subject`."""
    # A URL may have credentials before its host, and in its query.
    subject = re.sub(r"(?<=:/)(/?)([^/\s:]*:\S+|[^/\s]+)@", r"\1***@", str(subject))
    subject = re.sub(r"(:/[^\s?]*\?)\S*=\S*", r"\1***", subject)
    try:
        yield
    except ValueError as error:
        kind = DamageError if isinstance(error, DamageError) else ValueError
        raise kind(f"{subject}: {error}") from error
    except OSError as error:
        if error.errno is None or isinstance(error, NotSyncedError):
            raise
        raise OSError(error.errno, f"{subject}: {error.strerror}", error.filename) from error


@contextlib.contextmanager
def decoding(subject: str) -> Iterator[None]:
    """Like `naming`, around code that takes a file's structure for granted."""
    with naming(subject):
        try:
            yield
        except (*_MALFORMED, *_BAD_ZIP) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"It is truncated or damaged ({cause[:200]}).") from error

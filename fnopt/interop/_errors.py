"""Gives errors one form: the file, then the cause."""

import contextlib
import zipfile
from collections.abc import Iterator

# What Python raises where a file holds another type of value than its format calls for.
_MALFORMED = (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_BAD_ZIP = (zipfile.BadZipFile, NotImplementedError)


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Starts the message of any error of bad input with `subject`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
    except OSError as error:
        raise OSError(error.errno, f"{subject}: {error.strerror}") from error


@contextlib.contextmanager
def decoding(subject: str) -> Iterator[None]:
    """Like `naming`, around code that takes a file's structure for granted."""
    with naming(subject):
        try:
            yield
        except (*_MALFORMED, *_BAD_ZIP) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"It is truncated or damaged ({cause[:200]}).") from error

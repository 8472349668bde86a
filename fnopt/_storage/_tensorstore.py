"""Turns TensorStore's errors, all long `ValueError`s, into short ones of the right kind."""

import errno
import os
import re
from typing import Any

from fnopt._common.errors import DamageError


def wait(future: Any) -> Any:
    """Returns the result of an operation on a disk, or raises `DamageError` or `OSError`."""
    try:
        return future.result()
    except ValueError as error:
        raise _translated(str(error)) from error


def cause_of(text: str) -> str:
    """An error's text, without its status and its details."""
    return re.sub(r"^[A-Z_]+: ", "", re.split(r" \[[a-z_ ]+(\[\d+\])?='", text)[0])


def _translated(text: str) -> DamageError | OSError:
    if code := re.search(r"os_error_code='(\d+)'", text):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if re.search(r"Requested byte range .* is not valid|Unexpected EOF", text):
        file = re.search(r'local file "(.*?)"', text)
        return DamageError(f"{file[1] if file else 'a data file'} is truncated.")
    cause = cause_of(text)
    return OSError(errno.EIO, cause) if "retry attempts failed" in text else DamageError(cause)

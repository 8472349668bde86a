"""Turns TensorStore's errors, all long `ValueError`s, into short ones of the right kind."""

import errno
import os
import re
from typing import Any

from fnopt._common.errors import DamageError

# An error that has none of these, and no code of the system's, is about the bytes themselves.
_UNREACHED = re.compile(r"http_response_code|curl_code|CURL error|retry attempts failed")


def wait(future: Any) -> Any:
    """Returns the result of a TensorStore operation, or raises `DamageError` or `OSError`."""
    try:
        return future.result()
    except ValueError as error:
        raise _translated(str(error)) from error


def _translated(text: str) -> DamageError | OSError:
    if code := re.search(r"os_error_code='(\d+)'", text):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if re.search(r"Requested byte range .* is not valid|Unexpected EOF", text):
        file = re.search(r'local file "(.*?)"', text)
        return DamageError(f"{file[1] if file else 'a data file'} is truncated.")
    cause = re.sub(r"^[A-Z_]+: ", "", re.split(r" \[(source locations|tensorstore_spec)", text)[0])
    return OSError(errno.EIO, cause) if _UNREACHED.search(text) else DamageError(cause)

"""Requests to a bucket, through TensorStore, and their errors in words that hold no secret."""

import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorstore as ts

from fnopt._common.errors import DamageError
from fnopt._storage._location import T, cause_of

# About five minutes in all, since a bucket throttles its clients while it scales up.
RETRIES = {"max_retries": 16, "initial_delay": "125ms", "max_delay": "32s"}
# A request that takes longer is given up unless the server answers a ping.
PATIENCE_SECONDS = 20

_DENIED = "Check the credentials, and that they may list, read, write and delete there."
_REFUSALS = {
    301: (errno.EINVAL, "The bucket is in another region", "Set AWS_REGION to that one."),
    401: (errno.EACCES, "Access is denied", _DENIED),
    403: (errno.EACCES, "Access is denied", _DENIED),
    # Not ENOENT, which a caller may take for a run that is new.
    404: (errno.ENXIO, "There is no such bucket", "Check its name, or create it."),
    501: (errno.ENOTSUP, "The server lacks a feature", "It must support conditional writes."),
}
# A real store answers for a range with that range or an error, and names the object's generation.
_NO_OBJECT_STORE = re.compile(r"Failed to parse|Malformed|for value of size|etag not found")
_DAMAGE_STATUS = re.compile(r"DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT|NOT_FOUND")


def connect(scheme: str, bucket: str) -> "Client":
    """The client for a bucket. It is kept, since finding credentials can take seconds."""
    settings = (x for x in os.environ.items() if x[0].startswith(("AWS", "GOOGLE", "TENSORSTORE")))
    return _client(scheme, bucket, frozenset(settings))


@functools.lru_cache(maxsize=16)
def _client(scheme: str, bucket: str, settings: frozenset[tuple[str, str]]) -> "Client":
    return Client(scheme, bucket, dict(settings))


class Client:
    """One bucket. Its methods raise only `OSError`, except that `wait` may find damage."""

    def __init__(self, scheme: str, bucket: str, environment: dict[str, str]) -> None:
        self.url, self._environment = f"{scheme}://{bucket}", environment
        self.spec: dict[str, Any] = {"driver": "gcs", "bucket": bucket}
        if scheme == "s3":
            self.spec |= _s3_options(environment)
        self._connect()
        # The generation of an object that does not exist, for which TensorStore has no name.
        self.absent = ts.KvStore.open("memory://").result().read("none").result().stamp.generation

    def read(self, key: str) -> tuple[bytes | None, bytes]:
        """An object's bytes, or `None` if there is none, and its generation."""
        result = self._ask(lambda: self._store.read(key))
        return result.value if result.state == "value" else None, result.stamp.generation

    def write(self, objects: Mapping[str, bytes | None]) -> None:
        """Writes objects in parallel, and deletes those that are `None`."""

        def write_all() -> None:
            futures = [self._store.write(key, content) for key, content in objects.items()]
            for future in futures:  # Wait for all, so that none lands after a failure is reported.
                self._wait_while_alive(future)
            for future in futures:
                self._answer(future)

        self.retrying(write_all)

    def write_if(self, key: str, content: bytes | None, expected: bytes | None) -> bytes | None:
        """Writes if the object has the generation `expected`, and returns its new one if so."""
        stamp = self._ask(lambda: self._store.write(key, content, if_equal=expected))
        return stamp.generation or None

    def keys(self, prefix: str) -> list[str]:
        """What follows `prefix` in every key that starts with it."""
        # It lists a range, since a store at `prefix` would leave out the key that equals it.
        span = ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))
        keys = self._ask(lambda: self._store.list(span))
        return [key.decode().removeprefix(prefix) for key in keys]

    def checked_keys(self, prefix: str) -> set[str]:
        """Like `keys`, but allows for TensorStore ending a listing silently on Google's refusal."""
        keys = set(self.keys(prefix))
        if self.spec["driver"] == "gcs":
            keys.update(self.keys(prefix))  # The refusal may have been an expired token.
            if not keys:
                self._confirm_access(prefix)
        return keys

    def prove_listing(self, prefix: str, probe: str) -> None:
        """Raises if Google refuses listings, by writing the object `probe` and looking for it."""
        if self.spec["driver"] != "gcs":
            return
        try:
            self.write({prefix + probe: b"probe"})
        except PermissionError:
            return  # Whoever cannot write cannot start a run afresh either.
        try:
            if probe not in self.keys(prefix):
                raise _refusal(403, "a listing lacks an object that was just written")
        finally:
            self.write({prefix + probe: None})

    def retrying(self, work: Callable[[], T]) -> T:
        """Runs `work`. If it is denied, the credentials may be old, so it tries fresh ones."""
        try:
            return work()
        except PermissionError:
            self._connect()
            return work()

    def _connect(self) -> None:
        """Opens the bucket in a new context, which looks the credentials up again."""
        driver = self.spec["driver"]
        resources: dict[str, Any] = {f"{x}_request_retries": RETRIES for x in (driver, "http")}
        if driver == "s3" and self._environment.get("AWS_ACCESS_KEY_ID"):
            # The default provider would find them too, but logs errors if there is no ~/.aws.
            resources["aws_credentials"] = {"type": "environment"}
        self.context = ts.Context(resources)
        for_pings = {
            f"{driver}_request_concurrency": {"limit": 4},
            f"{driver}_request_retries": RETRIES | {"max_retries": 2},
        }
        try:
            self._store, self._pings = (
                ts.KvStore.open(self.spec, context=context).result()
                for context in (self.context, ts.Context(for_pings, parent=self.context))
            )
        except ValueError as error:
            raise ValueError(cause_of(str(error))) from None

    def _ask(self, request: Callable[[], Any]) -> Any:
        return self.retrying(lambda: self._answer(request()))

    def _confirm_access(self, prefix: str) -> None:
        # A caller who may not list usually gets a 403 for an absent object too. And Google tells
        # even a caller without credentials that a bucket does not exist.
        self.read(f"{prefix}ping")
        host = self._environment.get("TENSORSTORE_GCS_HTTP_URL", "https://storage.googleapis.com")
        spec = {"driver": "http", "base_url": f"{host}/storage/v1/b/"}
        buckets = self._answer(ts.KvStore.open(spec, context=self.context))
        try:
            if self._answer(buckets.read(self.spec["bucket"])).state == "missing":
                raise _refusal(404, "HTTP 404")
        except PermissionError:
            pass

    def _answer(self, future: Any) -> Any:
        """The result of a request that does not look into an object, and so finds no damage."""
        try:
            return self.wait(future)
        except DamageError as error:
            raise OSError(errno.EIO, str(error)) from None

    def wait(self, future: Any) -> Any:
        """The result of any operation on this bucket, or else `DamageError` or `OSError`."""
        self._wait_while_alive(future)
        if (error := future.exception()) is not None:
            # Not chained, as TensorStore quotes the server, which may quote the credentials.
            raise _translated(str(error), self.spec.get("endpoint"))
        return future.result()

    def _wait_while_alive(self, future: Any) -> None:
        """Waits for as long as the server answers pings. TensorStore alone has no time limit."""
        while not _ends_soon(future):
            ping = self._pings.read("ping", byte_range=slice(0, 0))
            if not _ends_soon(ping):
                if not future.done():
                    raise TimeoutError(errno.ETIMEDOUT, "The server does not answer.")
            elif "CURL error" in (failure := str(ping.exception())) and not future.done():
                raise _translated(failure, self.spec.get("endpoint"))


def _s3_options(environment: dict[str, str]) -> dict[str, Any]:
    """The endpoint and the region, which TensorStore does not read from the environment."""
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL", "")
    if endpoint and not re.fullmatch(r"https?://[^@?#]+", endpoint):
        raise ValueError("AWS_ENDPOINT_URL must be like https://host:port, without credentials.")
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION")
    options = {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    return {"driver": "s3", "use_conditional_write": True} | {k: v for k, v in options.items() if v}


def _ends_soon(future: Any) -> bool:
    try:
        future.exception(timeout=PATIENCE_SECONDS)
    except TimeoutError:
        return False
    return True


def _translated(text: str, endpoint: str | None) -> DamageError | OSError:
    if _NO_OBJECT_STORE.search(cause_of(text)):
        return OSError(errno.EIO, "The answer is not that of an object store.")
    if text.startswith("OUT_OF_RANGE"):
        return DamageError("a data file is truncated.")
    if found := re.search(r"\[(?:http_response_code='|HTTP code )(\d+)", text):
        name = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        return _refusal(int(found[1]), f"HTTP {found[1]} {name[1] if name else ''}".strip())
    if found := re.search(r"CURL error ([^:\[]+)", text):
        where = f" at {endpoint}" if endpoint else ""
        reason = f"The server cannot be reached{where}: {found[1].strip()}."
        return OSError(errno.ECONNABORTED, reason)
    cause = cause_of(text)
    return DamageError(cause) if _DAMAGE_STATUS.match(text) else OSError(errno.EIO, cause)


def _refusal(status: int, answer: str) -> OSError:
    if status == 400 and answer.endswith("Token"):  # This is S3's answer to an expired session.
        status = 401
    if status in _REFUSALS:
        code, cause, remedy = _REFUSALS[status]
        return OSError(code, f"{cause} ({answer}). {remedy}")
    if status in (408, 429) or status >= 500:
        return OSError(errno.ECONNABORTED, f"The server keeps failing ({answer}).")
    return OSError(errno.EIO, f"The server refused a request ({answer}).")

"""An object store. It has no rename and no lock, so a commit is one compare-and-swap.

    PREFIX/fnopt.json          the record: the result's manifest, or a marker that it is vacant
    PREFIX/.../TOKEN-*         a writer's data, which counts only once the record refers to it
    PREFIX/.../TOKEN-tmp-*     what a writer needs only until its commit
    PREFIX/*                   views: files for other programs, which follow from the record

One rule keeps every result whole: an object is deleted only if it was listed before the
deleter's own swap of the record. Its writer expects an earlier record, and so cannot commit.
"""

import contextlib
import dataclasses
import errno
import json
import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorstore as ts

from fnopt._common.errors import DamageError
from fnopt._storage._client import Client, connect
from fnopt._storage._location import RECORD, SCRATCH, Kind, Location, T

_OVERTAKEN = "Another writer saved or deleted there in the meantime."
_MARKER = re.compile(rb'\{"vacant": "[0-9a-f]{16}", "condemned": \[.*\]\}')
_DRAFT_FILE = re.compile(rf"[0-9a-f]{{16}}-({SCRATCH})?[0-9a-f]{{32}}")
# It also matches the empty objects that consoles and mounts make to stand for folders.
_DISPOSABLE = re.compile(rf"(.*/)?({_DRAFT_FILE.pattern}|\.DS_Store|)")


def is_draft_file(name: str) -> bool:
    """Whether a writer to a bucket made this file."""
    return _DRAFT_FILE.fullmatch(name) is not None


def is_vacant(record: bytes | None) -> bool:
    """Whether a record only marks that a save or a deletion has begun."""
    return record is not None and _MARKER.fullmatch(record) is not None


@dataclasses.dataclass(frozen=True)
class BucketLocation(Location):
    """A `Location` under gs:// or s3://."""

    client: Client
    key: str
    stamp: str = ""
    is_remote = True

    @classmethod
    def parsed(cls, url: str) -> "BucketLocation":
        scheme, _, rest = url.partition("://")
        if re.match(r"[^/]*[:@]|.*\?.*(Signature|Credential|Token)=", rest, re.IGNORECASE):
            raise ValueError(
                "A bucket's URL takes no credentials and no port. Give those in the environment, "
                "as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
            )
        bucket, *names = rest.split("/")
        if not any(names):
            raise ValueError(f"It is a bucket's root. Name a folder: {scheme}://{bucket}/run.")
        if {".", ".."} & set(names):
            raise ValueError("A bucket has no folders named '.' or '..'. Spell the path out.")
        return cls(connect(scheme, bucket), "/".join(filter(None, names)))

    def __str__(self) -> str:
        return f"{self.client.url}/{self.key}"

    def __truediv__(self, name: str) -> "BucketLocation":
        return dataclasses.replace(self, key=f"{self.key}/{name}") if name else self

    def read(self, most: int) -> bytes | None:
        content, _ = self.client.read(self.key)
        return content and content[:most]

    def children(self) -> list[str]:
        return sorted(_children(self.client.checked_keys(f"{self.key}/")) - {"", ".DS_Store"})

    def confirm_empty(self) -> None:
        self.client.prove_listing(f"{self.key}/", f"{secrets.token_hex(8)}-{_scratch_name()}")

    def kvstore(self) -> dict[str, Any]:
        return self.client.spec | {"path": f"{self.key}/"}

    def context(self) -> ts.Context:
        return self.client.context

    def wait(self, future: Any) -> Any:
        return self.client.wait(future)

    def retrying(self, work: Callable[[], T]) -> T:
        return self.client.retrying(work)

    @contextlib.contextmanager
    def stage(self, kind: Kind, *, overwrite: bool) -> Iterator["BucketDraft"]:
        draft = BucketDraft(self, kind, overwrite)
        try:
            while not draft.claim():
                pass
            with draft.reporting_rivals():
                yield draft
        except (ConnectionError, TimeoutError):
            raise  # A cleanup would only wait for the server again.
        except BaseException:
            draft.discard()
            raise
        draft.discard()

    def join(self, token: str) -> "BucketLocation":
        return dataclasses.replace(self, stamp=f"{token}-")

    def delete(self) -> None:
        marked = None
        while marked is None:
            record, generation = self.record()
            if not (keys := self.listing()):
                return
            condemned = _condemned(record) if is_vacant(record) else _children(keys)
            marked = self.swap(_marker(secrets.token_hex(8), condemned), generation)
        doomed = keys - {RECORD} - _foreign(keys, condemned)
        # The views go first, so that Orbax never takes what remains for a whole checkpoint.
        self.remove(key for key in doomed if "/" not in key)
        self.remove(key for key in doomed if "/" in key)
        self.client.write_if(f"{self.key}/{RECORD}", None, marked)

    def listing(self) -> set[str]:
        """The objects in this folder at any depth, by the rest of their keys."""
        return set(self.client.keys(f"{self.key}/"))

    def record(self) -> tuple[bytes | None, bytes]:
        """The record and its generation."""
        return self.client.read(f"{self.key}/{RECORD}")

    def swap(self, record: bytes, expected: bytes) -> bytes | None:
        """Returns the new generation, or `None` if the record is now another writer's."""
        if generation := self.client.write_if(f"{self.key}/{RECORD}", record, expected):
            return generation
        # A write whose answer was lost is sent again, and is then refused because of itself.
        found, generation = self.record()
        return generation if found == record else None

    def write(self, objects: Iterable[tuple[str, bytes | None]]) -> None:
        self.client.write({f"{self.key}/{key}": content for key, content in objects})

    def remove(self, keys: Iterable[str]) -> None:
        self.write((key, None) for key in keys)


class BucketDraft:
    """A `Draft` whose writers put their data in its final place, under names of their own."""

    def __init__(self, target: BucketLocation, kind: Kind, overwrite: bool) -> None:
        if kind.views is None:
            raise ValueError(f"A {kind.noun} needs a local or mounted file system.")
        self._target, self._kind, self._overwrite, self._views = target, kind, overwrite, kind.views
        self.token, self.published, self._may_have_committed = secrets.token_hex(8), False, False
        self._stamp = f"{self.token}-"
        # `claim` sets the record's generation, the key of the draft's first object, and the names
        # that the commit may replace, which are `None` for all.
        self._generation, self._probe = b"", ""
        self._replaces: set[str] | None = None

    def publish(self, files: Mapping[str, bytes] | None = None) -> None:
        record = (files or {})[RECORD]
        listed = self._target.listing()
        if self._probe not in listed:  # A rival's cleanup always deletes this oldest object.
            raise OSError(errno.ESTALE, _OVERTAKEN)
        # Check again, since the writing may have taken minutes.
        if self._replaces is not None and _foreign(listed, self._replaces):
            raise self._kind.wrong_kind_error()
        self._commit(record)
        try:
            self._withdraw_if_deleted()
            if self.published:
                views = self._write_views(record, listed)
                others = _foreign(listed, self._replaces or set())
                old = (listed - others) | self._kind.written_files(self._target, listed)
                self._target.remove(key for key in old - views - {RECORD} if not self._uses(key))
        except (OSError, ValueError) as error:
            text = "%s is saved, but its files for Orbax may be stale, and old data remains: %s"
            logging.getLogger("fnopt.checkpoint").warning(text, self._target, error)
        if not self.published:
            self._may_have_committed = False
            raise OSError(errno.ESTALE, _OVERTAKEN)

    def discard(self) -> None:
        """Deletes the data, unless the record may refer to it. It never raises."""
        # A marker stays. S3 cannot delete it atomically, and might hit a rival's commit instead.
        if not self._may_have_committed:
            with contextlib.suppress(OSError):
                self._target.remove(key for key in self._target.listing() if self._wrote(key))

    def claim(self) -> bool:
        """Finds the record that the commit will replace. False if a rival changed it meanwhile."""
        record, self._generation = self._target.record()
        try:
            self._replaces = self._check_place(record)
        except FileExistsError:
            if self._target.record()[1] != self._generation:
                return False
            raise
        # A rival may delete the probe, and then a correct server accepts a write to it too.
        if not any(self._honours_conditions() for _ in range(3)):
            raise OSError(
                errno.ENOTSUP,
                "The server does not honour conditional writes (If-Match and If-None-Match), "
                "without which one save could destroy another. Upgrade it, or save to a disk.",
            )
        if self._replaces is not None:
            marked = self._target.swap(_marker(self.token, self._replaces), self._generation)
            if marked is None:
                return False
            self._generation = marked
        return True

    @contextlib.contextmanager
    def reporting_rivals(self) -> Iterator[None]:
        """Reports an error as a rival's doing if a rival has deleted this draft's data."""
        try:
            yield
        except (ConnectionError, TimeoutError):
            raise
        except (OSError, DamageError) as error:
            if not self._may_have_committed and self._target.record()[1] != self._generation:
                raise OSError(errno.ESTALE, _OVERTAKEN) from error
            raise

    def _check_place(self, record: bytes | None) -> set[str] | None:
        """Returns the children to replace, or `None` for all. Raises if any must stay."""
        if record is not None and not is_vacant(record):
            self._kind.check_replaceable(self._target, overwrite=self._overwrite)
            return None
        keys = self._target.listing()
        if not _foreign(keys, _condemned(record)):
            return _condemned(record) & _children(keys)
        if record is not None:  # Something other than fnopt added files after the marker.
            raise self._kind.wrong_kind_error()
        self._kind.check_replaceable(self._target, overwrite=self._overwrite)
        replaced = _children(self._kind.written_files(self._target, keys))
        if others := _foreign(keys, replaced):
            reason = f"It has {min(others)}, which no save wrote, beside a damaged checkpoint."
            raise FileExistsError(errno.EEXIST, f"{reason} Move that file.")
        return replaced

    def _honours_conditions(self) -> bool:
        """Makes two writes that the server must refuse, to an object that does not matter."""
        client, self._probe = self._target.client, self._stamp + _scratch_name()
        key = (self._target / self._probe).key
        present = client.write_if(key, b"probe", None) or b""
        middle = len(present) // 2  # A generation is opaque, but has its framing at the ends.
        digit = b"1" if present[middle : middle + 1] == b"0" else b"0"
        other = present[:middle] + digit + present[middle + 1 :]
        return not any(client.write_if(key, b"probe", wrong) for wrong in (client.absent, other))

    def _commit(self, record: bytes) -> None:
        self._may_have_committed = True
        try:
            generation = self._target.swap(record, self._generation)
        except OSError as error:
            found = None
            with contextlib.suppress(OSError):
                found, generation = self._target.record()
            if found != record:  # The request may yet arrive.
                outcome = f"Either the new {self._kind.noun} or what was there before is in place."
                raise OSError(error.errno, f"{error.strerror} {outcome}") from None
        if generation is None:
            self._may_have_committed = False
            raise OSError(errno.ESTALE, _OVERTAKEN)
        self.published, self._generation = True, generation

    def _withdraw_if_deleted(self) -> None:
        """Undoes the commit if the data was deleted. MinIO accepts a swap of a deleted record."""
        if (self._target / self._probe).read(2**10) is None:
            # If this swap is refused, a later save has replaced this one and deleted the probe.
            self.published = self._target.swap(_marker(self.token), self._generation) is None

    def _write_views(self, record: bytes | None, listed: set[str]) -> set[str]:
        """Writes the views and returns their names. If a rival has committed, it writes those."""
        written: set[str] = set()
        while True:
            views = [*self._views(record).items()]
            self._target.remove(listed.intersection(dict(views[-1:])))
            self._target.write([*dict.fromkeys(written - dict(views).keys()).items(), *views[:-1]])
            self._target.write(views[-1:])
            previous, (record, _) = record, self._target.record()
            listed = written = set(dict(views))
            if record == previous:
                return written

    def _wrote(self, key: str) -> bool:
        return key.rpartition("/")[2].startswith(self._stamp)

    def _uses(self, key: str) -> bool:
        return self._wrote(key) and f"{self._stamp}{SCRATCH}" not in key


def _scratch_name() -> str:
    return f"{SCRATCH}{secrets.token_hex(16)}"


def _marker(token: str, condemned: Iterable[str] = ()) -> bytes:
    """A record that says "vacant". `condemned` names the children that may be deleted."""
    return json.dumps({"vacant": token, "condemned": sorted(condemned)}).encode()


def _condemned(marker: bytes | None) -> set[str]:
    return set(json.loads(marker)["condemned"]) if marker else set()


def _children(keys: Iterable[str]) -> set[str]:
    return {key.partition("/")[0] for key in keys}


def _foreign(keys: Collection[str], condemned: set[str]) -> set[str]:
    """The keys that no draft of this folder wrote, and that are not under a condemned name."""
    nested = tuple(key.removesuffix(RECORD) for key in keys if key.endswith(f"/{RECORD}"))
    kept = (key for key in keys if key != RECORD and key.partition("/")[0] not in condemned)
    return {key for key in kept if key.startswith(nested) or not _DISPOSABLE.fullmatch(key)}

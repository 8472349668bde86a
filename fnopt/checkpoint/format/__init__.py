"""The bytes of a checkpoint, on any storage: fnopt's manifest around Orbax's layout."""

from fnopt.checkpoint.format._cells import cell_shape
from fnopt.checkpoint.format._copy import copy
from fnopt.checkpoint.format._folder import (
    CHECKPOINT,
    condition,
    contents,
    has_metadata,
    identity,
    is_checkpoint,
    is_manifest,
    may_record,
    orbax_metrics,
)
from fnopt.checkpoint.format._manifest import decode_entries, encode_entries
from fnopt.checkpoint.format._read import Read, check, read
from fnopt.checkpoint.format._source import STALE, FnoptSource, Source, reading
from fnopt.checkpoint.format._write import Index, Order, Part, write_part

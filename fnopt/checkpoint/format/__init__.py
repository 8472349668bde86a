"""The bytes of a checkpoint, on any storage: fnopt's manifest around Orbax's layout."""

from fnopt.checkpoint.format._folder import (
    CHECKPOINT,
    condition,
    identity,
    inner_checkpoints,
    is_checkpoint,
    is_manifest,
    may_record,
)
from fnopt.checkpoint.format._index import SpreadMerge, merge
from fnopt.checkpoint.format._manifest import ITEM, decode_entry, encode_entry
from fnopt.checkpoint.format._orbax import orbax_metrics
from fnopt.checkpoint.format._read import (
    STALE,
    FnoptSource,
    Read,
    Source,
    check,
    open_source,
    read,
    reading,
)
from fnopt.checkpoint.format._write import Description, Part, copy

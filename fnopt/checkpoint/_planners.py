"""The two classes through which a user steers planning."""

import dataclasses
from typing import Any

import jax

from fnopt._common.names import PyTree
from fnopt.checkpoint._entries import Metadata
from fnopt.checkpoint._save_plan import describe, global_plan, local_plan


@dataclasses.dataclass
class SavePlanner:
    """Settles what is saved, and who writes it. Subclass it to change values on the way out.

    Attributes:
        dedup_save_to_lowest_rank: Whether the lowest process that holds a replicated
            chunk writes it. By default, such chunks even out the bytes per process.
    """

    dedup_save_to_lowest_rank: bool = False

    def transform(self, name: str, value: Any) -> Any:  # noqa: ARG002
        """Returns what to save in place of a leaf, which may differ in shape and dtype."""
        return value

    def metadata(self, tree: PyTree) -> Metadata:
        """Returns the metadata that saving `tree` on every process would give.

        Nothing is written or sent, and the leaves may be `jax.ShapeDtypeStruct`s.

        Example:
            >>> SavePlanner().metadata({"w": jax.ShapeDtypeStruct((8, 4), "float32")})["w"].nbytes
            128
        """
        contents = describe(tree, self.transform)
        plans = [local_plan(contents, process) for process in range(jax.process_count())]
        return Metadata(global_plan(plans, lowest_rank=self.dedup_save_to_lowest_rank).entries)


class LoadPlanner:
    """Subclass it to change values on the way in."""

    def expect(self, name: str, leaf: Any) -> Any:  # noqa: ARG002
        """Returns the template by which to read a leaf of `like`.

        Override it where the saved array has another shape or dtype than the leaf.
        """
        return leaf

    def transform(self, name: str, value: Any) -> Any:  # noqa: ARG002
        """Returns what to put in the tree in place of a value that was loaded."""
        return value

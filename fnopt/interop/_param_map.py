"""An old path."""

from typing import Any

from fnopt.interop import mapping


class ParamMap(mapping.ParamMap):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = mapping.ParamMap  # type: ignore[assignment]
        vars(self).update(state)

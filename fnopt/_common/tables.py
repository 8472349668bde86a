"""Shows facts about named leaves as a table, in a terminal or a notebook. Names stay text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Cells are shown with `str`."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def text(self) -> str:
        cells = [[printable(str(cell)) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join((printable(self.caption), *lines))

    def html(self) -> str:
        def element(tag: str, content: Any) -> str:
            # The class keeps a notebook from typesetting a name that has dollar signs.
            attributes = 'class="tex2jax_ignore mathjax_ignore" style="text-align:left"'
            return f"<{tag} {attributes}>{html.escape(printable(str(content)))}</{tag}>"

        def row(tag: str, cells: Iterable[Any]) -> str:
            return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

        head, body = row("th", self.header), "".join(row("td", cells) for cells in self.rows)
        caption = element("caption", self.caption)
        return f"<table>{caption}<thead>{head}</thead><tbody>{body}</tbody></table>"


class Tabular:
    """An object that prints as tables: in text at a terminal, and in HTML in a notebook."""

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(table.text().rstrip() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

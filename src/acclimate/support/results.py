"""How results show in a notebook and at a prompt."""

from markupsafe import Markup


class Summarised:
    """A result that shows a few rows in place of all its fields. A dataclass must be declared with `repr=False`."""

    def _rows(self) -> dict[str, object]:
        """Return each row's title and value. Rows without a value are left out."""
        raise NotImplementedError

    def _shown(self) -> list[tuple[str, object]]:
        return [(title, value) for title, value in self._rows().items() if value not in (None, "")]

    def __repr__(self) -> str:
        return "\n".join([type(self).__name__, *(f"  {title}: {value}" for title, value in self._shown())])

    def _repr_html_(self) -> str:
        row = Markup('<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>')
        return f"<table>{''.join(row.format(title, value) for title, value in self._shown())}</table>"

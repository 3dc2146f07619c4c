"""Choosing the label columns of a label list. The choice depends on the task, so rows keep all columns until then."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from acclimate.data.labels import Cell, is_flag, is_missing
from acclimate.support.readings import ambiguous, settle

Columns = Mapping[str, Sequence[Cell]]  # by heading
READING = "label columns"

NAME_HEADINGS = ("class name", "classname", "label name")
POSITION_HEADINGS = ("class index", "class idx", "label index", "label idx")
# Label headings by priority. The documented ones come first, so that a user can resolve an ambiguity with them.
RANKS = (
    ("label", "labels"),
    ("class",),
    (*NAME_HEADINGS, *POSITION_HEADINGS, "target", "targets", "category", "digit", "tags", "value", "y", "arr 1"),
)
LABEL_HEADINGS = tuple(heading for rank in RANKS for heading in rank)
ROW_NUMBERS = ("", "id", "index", "unnamed: 0")


def folded(heading: str) -> str:
    return " ".join(heading.casefold().replace("_", " ").split())


def from_columns(cells: Sequence[Cell], choose: Callable[[Columns], Iterable[Cell]]) -> list[Cell]:
    """Replace each row of named columns by the cell that `choose` makes of it. Joined lists may differ in columns."""
    lists: dict[tuple[str, ...], list[int]] = {}
    for row, cell in enumerate(cells):
        if isinstance(cell, dict):
            lists.setdefault(tuple(cell), []).append(row)
    chosen = list(cells)
    for headings, rows in lists.items():
        columns = {heading: [cells[row][heading] for row in rows] for heading in headings}
        for row, cell in zip(rows, choose(columns), strict=True):
            chosen[row] = cell
    return chosen


def label_heading(columns: Columns, where: str) -> str | None:
    """Return the heading that marks the label column, or None. "y" is taken for a coordinate if there is an "x"."""
    ignored = "y" if "x" in map(folded, columns) else None
    for rank in RANKS:
        headings = [heading for heading in columns if folded(heading) in rank and folded(heading) != ignored]
        for other in headings[1:]:
            if not _map_one_to_one(columns[headings[0]], columns[other]):
                remedy = "Give the right column the heading 'label'."
                raise ambiguous(f"{where}: the label", f"under '{headings[0]}'", f"under '{other}'", remedy)
        if headings:
            return min(headings, key=lambda heading: rank.index(folded(heading)))
    return None


def filled(columns: Columns) -> list[str]:
    """Return the headings of the non-empty columns, without row-number columns unless there are no others."""
    headings = [heading for heading, cells in columns.items() if any(cell is not None for cell in cells)]
    content = [heading for heading in headings if folded(heading) not in ROW_NUMBERS or _only_flags(columns, heading)]
    return content or headings


def are_flags(cells: Iterable[Cell]) -> bool:
    return all(is_flag(cell) or is_missing(cell) for cell in set(cells))


def column(columns: Columns, heading: str, where: str) -> Sequence[Cell]:
    settle(READING, [heading], "declared", where)
    return columns[heading]


def rows(columns: Columns, headings: Sequence[str], where: str) -> list[dict[str, Cell]]:
    settle(READING, list(headings), "declared", where)
    chosen = [columns[heading] for heading in headings]
    return [dict(zip(headings, row, strict=True)) for row in zip(*chosen, strict=True)]


def _only_flags(columns: Columns, heading: str) -> bool:
    """Return whether a named column holds only 0/1 flags, as it does for a class that is called "index"."""
    return bool(heading) and are_flags(columns[heading])


def _map_one_to_one(first: Sequence[Cell], second: Sequence[Cell]) -> bool:
    """Return whether two columns map one-to-one, as class names and class indices do."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))

"""Tables, between the Markdown that scripts print and the numbers that records hold.

In a record, a table is `{"headings": [...], "rows": [[cell, ...], ...]}`. A cell is a text, or its numbers with the
way to show them, as in `{"values": [2.5, 0.9], "format": "{:+.1f} ± {:.1f}"}`.
"""

import re
from itertools import groupby

# Not the digits within a name, such as ResNet-18 or `conv1`.
NUMBER = re.compile(r"(?<![\w.,+-])([+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?)(?![\w]|\.\d)")


def markdown(headings, rows):
    lines = [f"| {' | '.join(map(_shown, cells))} |" for cells in (headings, *rows)]
    return [lines[0], "|---" * len(headings) + "|", *lines[1:]]


def tables_in(lines):
    """The tables that a script printed. The first column names the rows, and stays text."""
    for is_table, group in groupby(lines, lambda line: line.startswith("|")):
        if is_table:
            headings, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in group)
            yield {"headings": headings, "rows": [[name, *map(_parsed, cells)] for name, *cells in rows]}


def _parsed(text):
    pieces = NUMBER.split(text.replace("{", "{{").replace("}", "}}"))
    numbers = pieces[1::2]
    if not numbers:
        return text
    pieces[1::2] = map(_placeholder, numbers)
    values = [(float if "." in number else int)(number.replace(",", "")) for number in numbers]
    return {"values": values, "format": "".join(pieces)}


def _placeholder(number):
    sign, commas = ("+" if number[0] == "+" else ""), ("," if "," in number else "")
    return f"{{:{sign}{commas}.{len(number.partition('.')[2])}f}}"


def _shown(cell):
    return cell if isinstance(cell, str) else cell["format"].format(*cell["values"])

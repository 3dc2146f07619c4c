"""Write the tables in the docs from the records in docs/records, which measure.py makes.

    python benchmarks/tables.py

A page asks for a table with a pair of comments, and everything between them is replaced:

    <!-- table: RECORD, WORDS -->
    <!-- end -->

That gives the record's first table whose title or headings hold WORDS, or without them its first. A study's tables
are those of its own report, and "Claim" is the table of its claims.
"""

import json
import re
from functools import cache

from formatting import markdown
from measure import RECORDS, ROOT

from acclimate.studies import STUDIES
from acclimate.studies.records import Manifest, Record
from acclimate.support.files import write_text

BLOCK = re.compile(r"(<!-- table: ([\w-]+)(?:, (.+?))? -->\n).*?(<!-- end -->)", re.DOTALL)


def report_of(head, rows):
    manifest = Manifest(**head["study"])
    study = STUDIES[manifest.study]
    records = [Record(**row) for row in rows]
    return study.report(manifest, records, {record.seed for record in records})


@cache
def tables_of(name):
    """The record's head, and each table as a title and lines."""
    head, *rows = map(json.loads, (RECORDS / f"{name}.jsonl").read_text("utf-8").splitlines())
    if "study" not in head:
        return head, [("", markdown(**table)) for table in rows]
    report = report_of(head, rows)
    tables = [(part.title, markdown(t.headings, t.rows)) for part in report.sections for t in part.tables]
    return head, [*tables, ("", markdown(["Claim", "Verdict", "Evidence"], report.claims))]


def block(match):
    opening, name, words, closing = match.groups()
    head, tables = tables_of(name)
    found = [lines for title, lines in tables if (words or "") in f"{title} {lines[0]}"]
    if not found:
        raise LookupError(f"The record '{name}' has no table with '{words}'.")
    origin = f"<sub>`{head['command']}` at {head['commit']}, on {head['machine']}.</sub>"
    return "\n".join([opening, *found[0], "", origin, closing])


def pages():
    """Each page, with the text that it should have."""
    return {page: BLOCK.sub(block, page.read_text("utf-8")) for page in sorted((ROOT / "docs").glob("*.md"))}


if __name__ == "__main__":
    for page, text in pages().items():
        write_text(page, text)

"""The docs' tables are what their records say."""

import importlib
import json
import re
from pathlib import Path

import pytest
from helpers import FIXTURES


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    module = importlib.import_module("tables")
    module.tables_of.cache_clear()
    return module


def test_no_page_differs_from_its_records(tables):
    pages = tables.pages()
    assert [page.name for page, text in pages.items() if text != page.read_text("utf-8")] == []
    shown = {match[2] for text in pages.values() for match in tables.BLOCK.finditer(text)}
    assert shown == {file.stem for file in tables.RECORDS.iterdir()}


def test_a_table_is_chosen_by_its_words_and_says_where_it_is_from(tables, monkeypatch, tmp_path):
    head, study = {"command": "run", "commit": "abc", "machine": "a CPU"}, FIXTURES / "v1" / "study"
    cells = [json.loads(line) for line in (study / "results.jsonl").read_text().splitlines()]
    records = {
        "script": [head, {"headings": ["A"], "rows": [["1"]]}, {"headings": ["B"], "rows": [["2"]]}],
        "study": [head | {"study": json.loads((study / "study.json").read_text())}, *cells],
    }
    for name, rows in records.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(tables, "RECORDS", tmp_path)

    def filled(request):
        return tables.BLOCK.sub(tables.block, f"<!-- table: {request} -->\nstale\n<!-- end -->").splitlines()[2:-1]

    assert filled("script, B") == ["| B |", "|---|", "| 2 |", "", "<sub>`run` at abc, on a CPU.</sub>"]
    assert f"| {100 * cells[0]['accuracy']:.1f} |" in "".join(filled("study, Trained on"))
    with pytest.raises(LookupError, match="no table with 'C'"):
        filled("script, C")


def test_a_printed_table_is_recorded_as_numbers(tables):
    formatting = importlib.import_module("formatting")
    printed = ["| Net | Gain | Of |", "|---|---|---|", "| ResNet-18 | +2.5 ± 0.90 | `conv1` 1,090 {x} |"]
    (table,) = formatting.tables_in(["A note", *printed])
    name, gain, other = table["rows"][0]
    assert (name, gain["values"], other["values"]) == ("ResNet-18", [2.5, 0.9], [1090])
    assert formatting.markdown(**table) == printed


def test_the_papers_summary_quotes_only_recorded_figures(tables):
    text = (tables.ROOT / "docs" / "papers.md").read_text("utf-8")
    summary = [line.split("|") for line in text.partition("\n## ")[0].splitlines() if line.startswith("|")]
    assert summary[0][3].strip() == "Ours"
    quoted = set(re.findall(r"\d+\.\d+", " ".join(cells[3] for cells in summary)))
    recorded = set(re.findall(r"\d+\.\d+", " ".join(match[0] for match in tables.BLOCK.finditer(text))))
    assert quoted
    assert quoted <= recorded

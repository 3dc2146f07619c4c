"""Fit `auto`'s rule, write it to src/acclimate/methods/auto/rule.json, and print how it does on what was left out.

    python benchmarks/refit.py [RESULTS.jsonl]

RESULTS is that of `acclimate study label-free`, and by default rule-records.jsonl.gz beside this file. Only the
sites of the fitting part are fitted on. A new term needs no new records, but a new score or candidate does.
The last rows let the rule choose again among the stored candidates of the reported part.
"""

import gzip
import sys
from pathlib import Path
from statistics import fmean

from acclimate.methods import auto
from acclimate.studies.label_free.refitting import chosen, fit_rule, left_out, source_of
from acclimate.studies.records import SiteRecord
from acclimate.support.files import write_text

RECORDS = Path(__file__).with_name("rule-records.jsonl.gz")
REPORTED = Path(__file__).parents[1] / "docs" / "records" / "study-label-free.jsonl"


def read(path=RECORDS):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        records = map(SiteRecord.model_validate_json, lines)
        return [record for record in records if record.half == "tune" and record.candidates]


def row(title, outcomes):
    gains = [100 * outcome.gain for outcome in outcomes]
    best = fmean(100 * max(c.gain for c in o.record.candidates if not c.probe) for o in outcomes)
    inside = fmean(o.forecast.low - 1e-4 <= o.gain <= o.forecast.high + 1e-4 for o in outcomes)
    praised = fmean(o.forecast.low > 0 for o in outcomes if o.gain > 0.1)
    losses = f"{sum(gain < -2 for gain in gains)} of {len(gains)}"
    return (
        f"| {title} | {fmean(gains):+.1f} | {best:+.1f} | {min(gains):+.1f} | {losses} | {inside:.0%} | {praised:.0%} |"
    )


def main(records):
    rule = fit_rule(records)
    write_text(Path(auto.__file__).with_name("rule.json"), rule.model_dump_json(indent=1) + "\n")
    print("| Left out | Mean gain | With hindsight | Worst | Lose over 2 | In the range | Large gains called helped |")
    print("|---" * 7 + "|")
    print(row("Nothing", [chosen(rule, record) for record in records]))
    print(row("The source's data set", left_out(records, source_of)))
    print(row("The kind of network", left_out(records, lambda record: record.net)))
    reported = [SiteRecord.model_validate_json(line) for line in REPORTED.read_text("utf-8").splitlines()[1:]]
    for method in ("auto", "auto, no profile", "auto, source"):
        judged = [record for record in reported if record.method == method and record.expected_gain]
        print(row(f"The reported classifiers: {method}", [chosen(rule, record) for record in judged]))


if __name__ == "__main__":
    main(read(*map(Path, sys.argv[1:])))

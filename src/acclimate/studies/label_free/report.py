"""The benchmark's figures: how much of the gain each method takes, how much harm it does, and whether it says so."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from matplotlib.figure import Figure

from acclimate.studies.claims import Claim, judge
from acclimate.studies.figures import COLOURS, panels
from acclimate.studies.label_free.running import AUTOS, BASELINES, PHOTO_STEPS
from acclimate.studies.label_free.sites import MIXES, PHOTO_SIDE, SMALL_SIDE
from acclimate.studies.records import Manifest, SiteRecord
from acclimate.studies.report import Picture, Report, Section, Table

LOSS, GREAT = 2, 5  # points
ORACLE = "oracle"
TARGETS = {"auto": (1.0, "With a profile"), "auto, no profile": (0.7, "Without a profile")}


@dataclass(frozen=True)
class Outcome:
    """Every method's record for one site and seed."""

    records: dict[str, SiteRecord]

    @property
    def base(self) -> SiteRecord:
        return self.records["base"]

    def gain(self, method: str) -> float:
        if method == ORACLE:
            return max(self.gain(name) for name in BASELINES if name in self.records)
        return round(100 * (self.records[method].accuracy - self.base.accuracy), 6)

    def misjudged(self, method: str) -> bool:
        verdict, gain = self.records[method].verdict, self.gain(method)
        return (verdict == "hurt" and gain > GREAT) or (verdict == "helped" and gain < -LOSS)


def describe(manifest: Manifest, records: Sequence[SiteRecord]) -> Report:
    sites: dict[tuple[str, int], dict[str, SiteRecord]] = defaultdict(dict)
    for record in records:
        sites[record.site, record.seed][record.method] = record
    methods = [name for name in (*BASELINES[1:], *AUTOS) if any(record.method == name for record in records)]
    whole = [Outcome(found) for found in sites.values() if found.keys() >= {"base", *methods}]
    halves = {half: found for half in ("report", "tune") if (found := [o for o in whole if o.base.half == half])}
    departures = [
        f"Small networks see {SMALL_SIDE} pixels, and pretrained ones {PHOTO_SIDE} where they were trained on 224.",
        f"On photos, TENT and InfoMax take {PHOTO_STEPS} steps. Elsewhere every method has its defaults.",
        "A site is scored on the images that it was adapted to, without their labels; a small one on more besides.",
        "The oracle is the best of the base, AdaBN, TENT and InfoMax for each site, chosen with the labels.",
        "The ImageNet sample may hold training images of the pretrained networks.",
    ]
    sections = [_section(half, outcomes, methods) for half, outcomes in halves.items()]
    return Report("Adapting without labels", _claims(halves.get("report", []), methods), sections, departures)


def _claims(outcomes: list[Outcome], methods: list[str]) -> list[Claim]:
    claims = []
    for method, (share, when) in TARGETS.items():
        texts = f"{when}, auto takes {share:.0%} of the oracle's gain.", f"{when}, auto does next to no harm."
        if not outcomes or not {method, *BASELINES[1:]} <= set(methods):
            claims += [judge(text, [], "This needs the reported half and every method.") for text in texts]
            continue
        gains = [o.gain(method) for o in outcomes]
        oracle = fmean(o.gain(ORACLE) for o in outcomes)
        losses = sum(gain < -LOSS for gain in gains)
        claims.append(judge(texts[0], [fmean(gains) >= share * oracle], f"{fmean(gains):+.1f} against {oracle:+.1f}."))
        evidence = f"{losses} of {len(gains)} sites lose over {LOSS} points, and the worst {-min(gains):.1f}."
        claims.append(judge(texts[1], [losses <= len(gains) / 20, min(gains) >= -GREAT], evidence))
    if judged := [(o, method) for o in outcomes for method in methods if o.records[method].verdict]:
        wrong = sum(o.misjudged(method) for o, method in judged)
        text = f"At most 1 verdict in 50 is hurt for a gain over {GREAT} points, or helped for a loss over {LOSS}."
        claims.append(judge(text, [wrong <= len(judged) / 50], f"{wrong} of {len(judged)} are."))
    return claims


def _section(half: str, outcomes: list[Outcome], methods: list[str]) -> Section:
    title = {"report": "The reported half", "tune": "The tuning half"}[half]
    text = f"{len(outcomes)} sites, on which the base scores {fmean(100 * o.base.accuracy for o in outcomes):.1f}. "
    text += "No setting was chosen on them." if half == "report" else "The thresholds were set on these."
    picture = Picture(f"{half}-gain", "Mean gain against worst loss, and each site.", partial(_draw, outcomes, methods))
    rows = [
        [o.base.site.partition(": ")[2], f"{100 * o.base.accuracy:.1f}", *(_cell(o, m) for m in methods)]
        for o in outcomes
    ]
    tables = [
        _summary(outcomes, methods),
        _groups(outcomes, methods),
        Table("Each site.", ["Site", "Base", *methods], rows),
    ]
    return Section(title, text, [picture], tables)


def _cell(outcome: Outcome, method: str) -> str:
    return f"{outcome.gain(method):+.1f} {outcome.records[method].verdict or ''}"


def _summary(outcomes: list[Outcome], methods: list[str]) -> Table:
    oracle = fmean(o.gain(ORACLE) for o in outcomes)
    rows = []
    for method in [*methods, ORACLE]:
        gains = [o.gain(method) for o in outcomes]
        row = [method, f"{fmean(gains):+.1f}", f"{fmean(gains) / oracle:.0%}" if oracle else "", f"{min(gains):+.1f}"]
        row += [str(sum(gain < -limit for gain in gains)) for limit in (LOSS, GREAT)]
        if judged := [o for o in outcomes if method != ORACLE and o.records[method].verdict]:
            unsure = sum(o.records[method].verdict == "unsure" for o in judged) / len(judged)
            row += [f"{sum(o.misjudged(method) for o in judged)} of {len(judged)}", f"{unsure:.0%}"]
            row.append(f"{median(o.records[method].seconds / o.base.seconds for o in judged):.0f}")
        rows.append(row + [""] * (9 - len(row)))
    headings = ["Method", "Mean gain", "Of the oracle's", "Worst", f"Lose over {LOSS}", f"Over {GREAT}"]
    headings += ["Wrong verdicts", "Unsure", "Time"]
    return Table("Gains are in points. Time is the median, in passes of predict.", headings, rows)


def _groups(outcomes: list[Outcome], methods: list[str]) -> Table:
    groups = {"No shift": [o for o in outcomes if not o.base.shifted]}
    for mix in MIXES:
        groups[f"Shifted, {mix} mix"] = [o for o in outcomes if o.base.shifted and o.base.mix == mix]
    groups["100 images or fewer"] = [o for o in outcomes if o.base.images <= 100]
    for outcome in outcomes:
        groups.setdefault(outcome.base.net, []).append(outcome)
    rows = [
        [name, str(len(members)), *(f"{fmean(o.gain(method) for o in members):+.1f}" for method in [*methods, ORACLE])]
        for name, members in groups.items()
        if members
    ]
    return Table("Mean gain, by kind of site and by network.", ["Sites", "Count", *methods, ORACLE], rows)


def _draw(outcomes: list[Outcome], methods: list[str]) -> Figure:
    figure, ((summary, sites),) = panels(1, 2, 4.6, 3.4)
    for row, (method, colour) in enumerate(zip([*methods, ORACLE], COLOURS, strict=False)):
        gains = [o.gain(method) for o in outcomes]
        point = max(0, -min(gains)), fmean(gains)
        summary.scatter(*point, color=colour, s=45)
        summary.annotate(method, point, (0, 6), textcoords="offset points", ha="center", fontsize=8)
        offsets = [row + 0.5 * (number * 0.618 % 1 - 0.5) for number in range(len(gains))]
        sites.scatter(gains, offsets, color=colour, s=7, alpha=0.6, linewidths=0)
    summary.set(xlabel="worst loss at any site (points)", ylabel="mean gain (points)")
    summary.margins(0.12)
    sites.axvline(0, color="grey", lw=0.6)
    sites.set_yticks(range(len(methods) + 1), [*methods, ORACLE])
    sites.set(xlabel="gain at each site (points)")
    sites.invert_yaxis()
    return figure

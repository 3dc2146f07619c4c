"""The benchmark's figures: how much of the gain each method takes, how much harm it does, and whether it says so."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from matplotlib.figure import Figure

from acclimate.studies.claims import Claim, judge
from acclimate.studies.figures import COLOURS, panels
from acclimate.studies.label_free.running import AUTOS, BASELINES, PHOTO_STEPS, WITH_SOURCE
from acclimate.studies.label_free.sites import MIXES, ONE_CLASS, PHOTO_SIDE, SMALL_SIDE
from acclimate.studies.records import Manifest, SiteRecord
from acclimate.studies.report import Picture, Report, Section, Table

LOSS, GREAT = 2, 5  # points
ORACLE = "oracle"
TARGETS = {WITH_SOURCE: 1.2, "auto": 0.8, "auto, no profile": 0.6}  # shares of the oracle's gain
PARTS = {
    "fresh": ("The reported part", "Nothing was tuned on their images or their networks."),
    "report": ("The second half", "They were seen often while `auto`'s candidates were designed."),
    "tune": ("The tuning part", "`auto`'s margins were set on these."),
}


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


def _count(checks: list[bool]) -> str:
    return f"{sum(checks)} of {len(checks)}" if checks else ""


def describe(manifest: Manifest, records: Sequence[SiteRecord]) -> Report:
    sites: dict[tuple[str, int], dict[str, SiteRecord]] = defaultdict(dict)
    for record in records:
        sites[record.site, record.seed][record.method] = record
    sections = []
    claims = _claims([], [])
    for part in PARTS:
        found = [site for site in sites.values() if next(iter(site.values())).half == part]
        methods = [name for name in (*BASELINES[1:], *AUTOS) if any(name in site for site in found)]
        if outcomes := [Outcome(site) for site in found if site.keys() >= {"base", *methods}]:
            sections.append(_section(part, outcomes, methods))
            claims = _claims(outcomes, methods) if part == "fresh" else claims
    departures = [
        f"Small networks see {SMALL_SIDE} pixels, and pretrained ones {PHOTO_SIDE} where they were trained on 224.",
        f"On photos, TENT and InfoMax take {PHOTO_STEPS} steps. Elsewhere every method has its defaults.",
        "A site is scored on the images that it was adapted to, without their labels; a small one on more besides.",
        "The oracle is the best of the base, AdaBN, TENT and InfoMax for each site, chosen with the labels.",
        "A segmenter's gain is in mean IoU.",
        "The ImageNet sample may hold training images of the pretrained networks.",
    ]
    return Report("Adapting without labels", claims, sections, departures)


def _claims(outcomes: list[Outcome], methods: list[str]) -> list[Claim]:
    autos = [method for method in TARGETS if method in methods] if set(BASELINES[1:]) <= set(methods) else []

    def share(method: str) -> tuple[bool, str]:
        gain, oracle = (fmean(o.gain(name) for o in outcomes) for name in (method, ORACLE))
        return gain >= TARGETS[method] * oracle, f"{gain:+.1f} against {oracle:+.1f}"

    def worst(method: str) -> tuple[bool, str]:
        least = min(o.gain(method) for o in outcomes)
        return least >= -GREAT, f"{least:+.1f}"

    def often(checks: list[bool], least: float) -> tuple[bool, str]:
        return sum(checks) >= least * len(checks), _count(checks) or "none"

    tests: dict[str, Callable[[str], tuple[bool, str]]] = {
        "auto takes 120 % of the oracle's gain with source images, 80 % with a profile and 60 % with neither.": share,
        f"No site loses over {GREAT} points.": worst,
        f"29 sites in 30 lose {LOSS} points at most.": lambda m: often([o.gain(m) >= -LOSS for o in outcomes], 29 / 30),
    }
    claims = []
    for text, test in tests.items():
        results = {method: test(method) for method in autos}
        evidence = "; ".join(f"{method}: {figure}" for method, (_, figure) in results.items())
        claims.append(judge(text, [met for met, _ in results.values()], evidence or "This needs the reported part."))
    return claims


def _section(part: str, outcomes: list[Outcome], methods: list[str]) -> Section:
    title, use = PARTS[part]
    text = (
        f"{len(outcomes)} sites, on which the base scores {fmean(100 * o.base.accuracy for o in outcomes):.1f}. {use}"
    )
    picture = Picture(f"{part}-gain", "Mean gain against worst loss, and each site.", partial(_draw, outcomes, methods))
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
            row.append(_count([o.misjudged(method) for o in judged]))
            row.append(f"{median(o.records[method].seconds / o.base.seconds for o in judged):.0f}")
        rows.append(row + [""] * (8 - len(row)))
    headings = ["Method", "Mean gain", "Of the oracle's", "Worst", f"Lose over {LOSS}", f"Over {GREAT}"]
    headings += ["Wrong verdicts", "Time"]
    return Table("Gains are in points. Time is the median, in passes of predict.", headings, rows)


def _groups(outcomes: list[Outcome], methods: list[str]) -> Table:
    groups = {"No shift": [o for o in outcomes if not o.base.shifted]}
    for mix in (*MIXES, *ONE_CLASS):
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
        summary.scatter(*point, color=colour, s=45, label=method)
        offsets = [row + 0.5 * (number * 0.618 % 1 - 0.5) for number in range(len(gains))]
        sites.scatter(gains, offsets, color=colour, s=7, alpha=0.6, linewidths=0)
    summary.set(xlabel="worst loss at any site (points)", ylabel="mean gain (points)")
    summary.legend(frameon=False, fontsize=8)
    sites.axvline(0, color="grey", lw=0.6)
    sites.set_yticks(range(len(methods) + 1), [*methods, ORACLE])
    sites.set(xlabel="gain at each site (points)")
    sites.invert_yaxis()
    return figure

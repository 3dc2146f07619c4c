"""The league's tables. A lead is over the better of the base and the best script, at each site."""

import json
from functools import partial
from statistics import fmean, stdev
from typing import NamedTuple

from playing import ALL_WAYS, SHEETS, applies, result_file
from sites import Site

SUMMARY = "Sites", "Gain", "Worst gain", "The best script's gain", "Lead", "Worst lead"
GAINS = {"Over 20": (20, 100), "10 to 20": (10, 20), "0 to 10": (0, 10), "None": (-100, 0)}


class Outcome(NamedTuple):
    site: Site
    base: dict
    scripts: dict
    ours: dict

    @property
    def script(self):
        return max(self.scripts["scores"].values())

    @property
    def gain(self):
        return self.ours["score"] - self.base["score"]

    @property
    def lead(self):
        return self.ours["score"] - max(self.base["score"], self.script)


def outcomes(sites, way, digest):
    names = "base", f"scripts {ALL_WAYS[way].labels}", f"{digest} {way}"
    played = [site for site in sites if applies(site, way)]
    return [Outcome(site, *(json.loads(result_file(site, name).read_text()) for name in names)) for site in played]


def title(way):
    return ALL_WAYS[way].title


def table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def mean_and_error(values):
    return f"{fmean(values):+.1f} ± {stdev(values) / len(values) ** 0.5:.1f}" if values[1:] else f"{values[0]:+.1f}"


def summary(name, found):
    gains, leads = [own.gain for own in found], [own.lead for own in found]
    script = fmean(own.script - own.base["score"] for own in found)
    figures = [mean_and_error(gains), f"{min(gains):+.1f}", f"{script:+.1f}", mean_and_error(leads)]
    return [name, str(len(found)), *figures, f"{min(leads):+.1f}"]


def overconfidence(name, found):
    excess = [own.ours["confidence"] - own.ours["score"] for own in found if "confidence" in own.ours]
    base = [own.base["confidence"] - own.base["score"] for own in found if "confidence" in own.base]
    return [name, *(f"{value:+.1f}" for value in (fmean(excess), min(excess), max(excess), fmean(base)))]


def time_ratio(found):
    ours = sum(own.ours["seconds"] for own in found)
    passes = ours / sum(own.base["seconds"] for own in found)
    return f"{ours / sum(own.scripts['seconds'] for own in found):.1f} ({passes:.1f})"


def mean_lead(found):
    return f"{fmean(own.lead for own in found):+.1f}"


def by_network(name, found, networks, cell):
    groups = [found, *([own for own in found if own.site.network == network] for network in networks)]
    return [name, *(cell(group) if group else "" for group in groups)]


def at_site(site, results):
    cells = {way: next((own for own in found if own.site == site), None) for way, found in results.items()}
    base = next(own.base["score"] for own in cells.values() if own)
    figures = [f"{own.ours['score']:.1f} ({own.script:.1f})" if own else "" for own in cells.values()]
    return [str(site).replace(">", " to "), f"{base:.1f}", *figures]


def print_tables(sites, ways, digest):
    results = {way: found for way in ways if (found := outcomes(sites, way, digest))}
    table(["`adapt`", *SUMMARY], [summary(title(way), found) for way, found in results.items()])

    networks = list(dict.fromkeys(site.network for site in sites))
    for heading, cell in (
        ("Lead by network", mean_lead),
        ("Time, as a multiple of the scripts' (and of `predict`)", time_ratio),
    ):
        row = partial(by_network, networks=networks, cell=cell)
        table([heading, "All", *networks], [row(title(way), found) for way, found in results.items()])
    if any("confidence" in own.base for found in results.values() for own in found):
        rows = [overconfidence(title(way), found) for way, found in results.items()]
        table(["Confidence minus accuracy", "Mean", "Least", "Most", "The base's mean"], rows)
    shown = {way: found for way, found in results.items() if way not in ("source", "quick")}
    if shown:
        table(["Each site (the best script)", "Base", *map(title, shown)], [at_site(site, shown) for site in sites])


def against_all_labels(name, found, everything):
    """The reference at each site is the better of `adapt` and the scripts, given every label."""
    ceilings = {own.site: max(own.ours["score"], own.script) - own.base["score"] for own in everything}
    gain = fmean(own.gain for own in found if own.site in ceilings)
    ceiling = fmean(ceilings.values())
    return [name, str(len(ceilings)), f"{gain:+.1f}", f"{ceiling:+.1f}", f"{gain / ceiling:.0%}"]


def print_teacher_tables(sites, ways, digest):
    results = {way: found for way in ways if (found := outcomes(sites, way, digest))}
    taught = {way: found for way, found in results.items() if ALL_WAYS[way].teacher}
    rejected = {way: sum(bool(own.ours["objection"]) for own in found) for way, found in taught.items()}
    rows = [[*summary(title(way), found), str(rejected[way])] for way, found in taught.items()]
    table(["Teacher", *SUMMARY, "Sites where it was rejected"], rows)
    if "all" in results:
        rows = [against_all_labels(title(way), found, results["all"]) for way, found in taught.items()]
        table(["PACS and Office-31", "Sites", "Gain", "Gain with all labels", "Share"], rows)
    played = dict.fromkeys(own.site for found in results.values() for own in found)
    table(["Each site (the best script)", "Base", *map(title, results)], [at_site(site, results) for site in played])


def print_sheet_table(sites, digest):
    """The true gain is that on the site's other images."""
    rows = []
    for count in SHEETS:
        names = "base", f"{digest} sheet {count}"
        found = [[json.loads(result_file(site, name).read_text()) for name in names] for site in sites]
        for band, (low, high) in GAINS.items():
            own = [ours for base, ours in found if low < ours["score"] - base["score"] <= high]
            helped, met = sum(ours["verdict"] == "helped" for ours in own), sum(ours["met"] for ours in own)
            rows.append([str(count), band, str(len(own)), str(helped), str(met)])
    table(["Labels on one sheet", "True gain", "Sites", "`helped`", "Pass the gate"], rows)

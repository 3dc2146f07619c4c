"""Starting from an earlier adapter, but only where that is ahead of starting from the base."""

from dataclasses import replace

from acclimate.adapters import Adapter
from acclimate.engine.statistics import owned_layers
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.verdict import separation_gain
from acclimate.methods.site import Site
from acclimate.model import Domain
from acclimate.summaries.memory import memories_in

SAMPLE = 512, 96  # images, for a cheap and for a costly network
STATISTICS = {"steps": 0, "calibration": max(SAMPLE)}
PASSED_OVER = (
    "The adapter from --start does not help on these images with this base, so this run started from the base."
)


def warm_started(site: Site, earlier: Domain) -> Site:
    """Return the site with `earlier` as its start, if that beats the base. Each is also tried with new statistics.

    A retrained base may have reordered its channels, and then the old tensors are worse than none.
    """
    old = earlier.adapter
    assert old is not None
    known = site.images.known
    sample = (site.images[known] if known.any() else site.images).shuffled("start", site.given.seed)
    sample = sample[: site.model.budget.images(*SAMPLE)]
    if not known.any() and not site.before.decides:
        return site  # without labels or classes, the two cannot be compared
    trial = replace(site, backbone="frozen", monitor=None, source=None)

    def variants(adapter: Adapter) -> list[tuple[Adapter, Observation]]:
        domains = [Domain(adapter)]
        site.model.put(site.name, domains[0])
        if owned_layers(site.model, site.name):
            domains.append(trial.fit(adapter, [], STATISTICS, sample).domain)
        return [(domain.adapter or adapter, trial.observe(domain, sample)) for domain in domains]

    cold = variants(site.unchanged())
    warm = variants(old)

    def score(variant: tuple[Adapter, Observation]) -> float:
        if stats := variant[1].stats:
            return -float(site.model.task.scoring.errors_in(stats).mean())
        return separation_gain(cold[0][1], variant[1])

    best = max(warm, key=score)
    site.model.put(site.name, Domain(site.adapter))
    if score(best) <= max(map(score, cold)):
        return site
    started = replace(site, start=best[0], inherited=memories_in(earlier.training))
    vars(started)["before"] = site.before  # it was taken before any backbone could train
    return started

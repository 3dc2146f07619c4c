"""`auto` with 10, 30 and 100 labels, against plain baselines. Needs $ACCLIMATE_DATA and the extra `study`.

Prints the table in docs/results-auto.md, and draws the picture if given its path. It takes every STRIDE-th shifted
site of `study label-free`'s second half that has a small batch-norm network, and scores the images without a label.
"""

import copy
import sys
import time
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import acclimate
from acclimate import cli
from acclimate.studies.label_free import sites
from acclimate.studies.label_free.running import network

COUNTS, STRIDE = (10, 30, 100), 5


def norm_tuning(model, x, y, count):
    net = copy.deepcopy(model.net).requires_grad_(False).train()
    norms = [p.requires_grad_() for layer in net if isinstance(layer, torch.nn.BatchNorm2d) for p in layer.parameters()]
    optimiser = torch.optim.Adam(norms, 1e-2)
    for rows in torch.randint(count, (100, 32)):
        optimiser.zero_grad()
        F.cross_entropy(net(x[rows] / 255), y[rows]).backward()
        optimiser.step()
    return net.eval()(x / 255).argmax(1)


@torch.no_grad()
def adabn_and_head(model, x, y, count):
    if len(y[:count].unique()) == 1:  # a head needs two classes
        return y[:1].expand(len(y))
    features = copy.deepcopy(model.net).train()[:-1](x / 255)
    return torch.tensor(LogisticRegression(max_iter=500).fit(features[:count], y[:count]).predict(features))


def auto(model, x, y, count):
    acclimate.adapt(model, (x, torch.where(torch.arange(len(y)) < count, y, -1)), "site", replace=True)
    return model.predict(x, "site").argmax(1)


def supervised(model, x, y, count):
    acclimate.adapt(model, (x[:count], y[:count]), "site", method="supervised", replace=True)
    return model.predict(x, "site").argmax(1)


def base(model, x, y, count):
    return model.predict(x).argmax(1)


def main(picture=None):
    cli._keep_freed_memory()
    torch.manual_seed(0)
    plans = [p for p in sites.plans("report") if p.net in ("plain", "shallow") and p.shifted and p.seen == p.scored]
    methods = {"Norm tuning": norm_tuning, "AdaBN and a new head": adabn_and_head}
    methods |= {"`supervised`": supervised, "`auto`": auto}
    runs = [("Base", base, 0), ("`auto`", auto, 0), *((name, run, n) for n in COUNTS for name, run in methods.items())]
    results = defaultdict(list)
    for plan in plans[::STRIDE]:
        model, (x, y) = network(plan.half, plan.source, plan.net), plan.images()
        for name, run, count in runs:
            start = time.process_time()
            predicted, truth = run(model, x, y, count)[max(COUNTS) :], y[max(COUNTS) :]
            balanced = recall_score(truth, predicted, labels=truth.unique(), average="macro")
            results[name, count].append(
                (100 * (predicted == truth).double().mean(), 100 * balanced, time.process_time() - start)
            )
    means = {key: np.mean(values, axis=0) for key, values in results.items()}
    print(f"| Method, {len(plans[::STRIDE])} sites | Labels | Accuracy | Balanced | CPU seconds |\n" + "|---" * 5 + "|")
    for (name, count), values in means.items():
        print(f"| {name} | {count} | {' | '.join(f'{value:.1f}' for value in values)} |")
    print(f"\n| `auto`'s worst site, against | {' | '.join(f'{n} labels' for n in COUNTS)} |\n" + "|---" * 4 + "|")
    for title, name, labelled in (("Itself without labels", "`auto`", 0), ("`supervised`", "`supervised`", 1)):
        gaps = (np.subtract(results["`auto`", n], results[name, labelled * n])[:, 0].min() for n in COUNTS)
        print(f"| {title} | {' | '.join(f'{gap:+.1f}' for gap in gaps)} |")
    if picture:
        figure = Figure(figsize=(7.5, 3), layout="constrained")
        for column, (axes, title) in enumerate(
            zip(figure.subplots(1, 2), ("Accuracy", "Balanced accuracy"), strict=True)
        ):
            for name in methods:
                counts = [count for other, count in means if other == name]
                values = [means[name, count][column] for count in counts]
                axes.plot([(0, *COUNTS).index(count) for count in counts], values, "o-", label=name.strip("`"))
            axes.axhline(means["Base", 0][column], color="grey", linestyle=":", label="Base")
            axes.set(title=f"{title} (%)", xlabel="labels", xticks=range(4), xticklabels=(0, *COUNTS))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

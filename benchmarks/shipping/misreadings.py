"""How many planted misreadings stop a run, and how many real shifts do. Needs $ACCLIMATE_DATA and the extra `dev`.

    python -m benchmarks.shipping.misreadings [report|tune]

The networks and sites are those of small/. The thresholds were set on the tuning half's sites. The small
networks take most of an hour to train, so both halves share the tuning half's.
"""

import sys
from collections import defaultdict

import torch

import acclimate
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.misreadings import stop_if_mispaired, stop_if_misread
from benchmarks.small import sites
from benchmarks.small.networks import network

IMAGES = 256
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
REAL = "Real shifts and unshifted sites, which must not stop"


def stops(model, images, labels=None, outputs=None):
    """With the model's profile, and without. `outputs` are the base's for these images."""
    stopped = []
    for form in (model, model.bare()):
        try:
            loaded = load_inputs(form, (images, labels), labelled=None, seed=0)
            stop_if_misread(form, loaded, Runtime.choose())
            if labels is not None:
                stop_if_mispaired(form, loaded, form.task.scoring.stats(outputs, labels))
        except acclimate.InputError:
            stopped.append(True)
        else:
            stopped.append(False)
    return stopped


def outputs_of(model, images):
    return torch.cat([model.predict(batch).log() for batch in images.split(32)])


def unnormalised(model, own):
    """The same network, wrapped and profiled for a loader that normalises."""
    wrapped = acclimate.Adaptable(model.net, example=own[:2])
    acclimate.profile(wrapped, own[:64])
    return wrapped


def planted(model, images, labels):
    """Each misreading that can happen to this network's own images."""
    yield "A loader has normalised by ImageNet's mean and std", stops(model, (images - MEAN) / STD)
    yield "A loader has scaled from −1 to 1", stops(model, 2 * images - 1)
    wanted = model.preprocessing
    if wanted.mean != (0.0,):
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (wanted.mean, wanted.std))
        yield "The network's normalisation is left out", stops(unnormalised(model, (images - mean) / std), images)
    if not torch.equal(images, images.flip(1)):
        yield "Red and blue are swapped", stops(model, images.flip(1))
    outputs = outputs_of(model, images)
    yield "The labels are off by one", stops(model, images, (labels + 1) % len(model.classes), outputs)
    counts, commonest = labels.bincount().topk(2)
    if counts.min() > 1:
        order = torch.arange(len(model.classes))
        order[commonest] = commonest.flip(0)
        yield "Two classes are swapped", stops(model, images, order[labels], outputs)


def main(half="report"):
    found = defaultdict(list)
    planted_in = set()
    for plan in sites.plans(half):
        model = network("tune" if (plan.source, plan.net) in sites.SMALL_NETS else half, plan.source, plan.net)
        images, labels = (part[: plan.seen] for part in plan.images())
        results = [(REAL, stops(model, images, labels, outputs_of(model, images)))]
        if (plan.source, plan.net) not in planted_in:
            planted_in.add((plan.source, plan.net))
            images, labels = sites.unshifted(plan.source, half, IMAGES)
            results += planted(model, images / 255, labels)
        for kind, stopped in results:
            found[kind].append(stopped)
            if stopped != [kind != REAL] * 2:
                print(kind, plan.name, stopped, file=sys.stderr, flush=True)
    real = found.pop(REAL)
    rows = found | {"All planted misreadings": [case for cases in found.values() for case in cases], REAL: real}
    print("| Data | Cases | Stopped, with a profile | Stopped, without one |\n|---|---|---|---|")
    for kind, cases in rows.items():
        print(f"| {kind} | {len(cases)} | {' | '.join(str(sum(column)) for column in zip(*cases, strict=True))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A segmenter and a detector. Their scripts are acclimate's own plain methods, which need no loop of the user's."""

from functools import partial

import torch
from sites import DENSE_POOL, DENSE_TEST, ROOT, cell_photos, street_scenes

import acclimate

VOID = 255
LEAST_OBJECTS = 20  # of a class among the scored photos, since six platelets must not decide a third of a score


class Dense:
    def __init__(self, site, folder):
        self.file = folder / f"{site.network}-{site.source}.safetensors"
        if not self.file.exists():
            self.trained(site).save(self.file)
        self.source, self.pool, self.test = self.images(site)

    def model(self, *_):
        return acclimate.load(self.file)

    def adapted(self, data, **options):
        model = self.model()
        acclimate.adapt(model, data, "site", **options)
        return model

    def script_score(self, model):
        return self.score(model, "site")["score"]

    def shared_seconds(self):
        return 0

    def scripts(self, count):
        if count:
            return {"norms": partial(self.adapted, tuple(part[:count] for part in self.pool), method="supervised")}
        adabn = partial(self.adapted, self.data(0), method="adabn")
        first = next(name for name, layer in self.model().net.named_modules() if hasattr(layer, "running_mean"))
        return {"AdaBN": adabn, "first layer": partial(adabn, kind=acclimate.Norm(include=[first]))}


class Segmenter(Dense):
    def trained(self, site):
        return acclimate.train(ROOT / "camvid" / site.source / "train", "unet", task="segmentation")

    def images(self, site):
        source = street_scenes(f"{site.source}/train", 200)
        if site.target != site.source:
            return source, street_scenes("dusk/train", DENSE_POOL), street_scenes("dusk/test", DENSE_TEST)
        images, masks = street_scenes("day/test", DENSE_POOL + DENSE_TEST, site.corruption)
        return source, (images[:DENSE_POOL], masks[:DENSE_POOL]), (images[DENSE_POOL:], masks[DENSE_POOL:])

    def data(self, count):
        return self.labelled_at(range(count)) if count else self.pool[0]

    def labelled_at(self, rows):
        images, masks = self.pool
        return images, masks.where(torch.isin(torch.arange(len(masks)), torch.tensor(rows)).view(-1, 1, 1), VOID)

    def score(self, model, domain):
        return {"score": 100 * acclimate.evaluate(model, self.test, domain).metrics["mean_iou"]}


class Detector(Dense):
    def trained(self, site):
        return acclimate.train(ROOT / "detection/cells" / site.source / "train", "centernet", size=128, steps=500)

    def images(self, site):
        if site.target == site.source:  # its training photos would be no new site
            images, targets = cell_photos(f"{site.target}/test", DENSE_POOL + DENSE_TEST, site.corruption)
            pool, test = (images[:DENSE_POOL], targets[:DENSE_POOL]), (images[DENSE_POOL:], targets[DENSE_POOL:])
        else:
            pool = cell_photos(f"{site.target}/train", DENSE_POOL, site.corruption)
            test = cell_photos(f"{site.target}/test", DENSE_TEST, site.corruption)
        return cell_photos(f"{site.source}/train", 150), pool, test

    def data(self, count):
        return self.labelled_at(range(count)) if count else (self.pool[0], None)

    def labelled_at(self, rows):
        images, targets = self.pool
        return images, [target if row in rows else None for row, target in enumerate(targets)]

    def score(self, model, domain):
        objects = torch.cat([target["labels"] for target in self.test[1]]).bincount(minlength=len(model.classes))
        by_class = acclimate.evaluate(model, self.test, domain).per_class
        common = [by_class[name] for name, count in zip(model.classes, objects, strict=True) if count >= LEAST_OBJECTS]
        return {"score": 100 * sum(common) / len(common)}

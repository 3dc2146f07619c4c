"""A user's pretrained classifiers, and the plain PyTorch scripts that the user would try before acclimate."""

import copy
import hashlib
import time
from functools import partial

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from sites import class_names, site_images, source_images
from sklearn.linear_model import LogisticRegression
from torch import nn

import acclimate

BATCH = 32
ORIGINAL = 224  # pixels: no photo of the league is larger


def with_labels(pool, rows):
    images, labels = pool
    return images, labels.where(torch.isin(torch.arange(len(labels)), torch.tensor(rows)), -1)


class Classifier:
    """`scripts` maps a name to a function that returns a predictor, from images in bytes to classes."""

    def __init__(self, site, folder):
        self.source = source_images(site.source, self.side)
        self.pool, self.test = site_images(site, self.side)
        torch.manual_seed(0)  # for the new head
        self.net = self.build(len(class_names(site.source))).eval()
        config = self.net.pretrained_cfg
        self.preprocessing = acclimate.Preprocessing(size=self.side, mean=config["mean"], std=config["std"])
        file = folder / f"{site.network}-{site.source}.safetensors"
        if not file.exists():
            torch.manual_seed(0)
            save_file({name: tensor.contiguous() for name, tensor in self.trained().state_dict().items()}, file)
        self.net.load_state_dict(load_file(file))

    def wrapped(self, site):
        return acclimate.Adaptable(self.net, classes=class_names(site.source), preprocessing=self.preprocessing)

    def model(self, folder, site):
        file = folder / f"{site.network}-{site.source}-model.safetensors"
        if not file.exists():
            model = self.wrapped(site)
            acclimate.profile(model, self.source)
            model.save(file)
        return acclimate.load(file, self.net)

    def data(self, count):
        return self.labelled_at(range(count))

    def labelled_at(self, rows):
        return with_labels(self.pool, rows)

    def originals(self, site, count):
        """The site's and the source's images before they are reduced for the network. A corruption comes after that."""
        side = self.side if site.corruption else ORIGINAL
        return with_labels(site_images(site, side)[0], range(count)), source_images(site.source, side)

    def untrained_teacher(self, site):
        classes = class_names(site.source)
        torch.manual_seed(0)
        net = timm.create_model("resnet18", num_classes=len(classes), zero_init_last=False)
        return acclimate.Adaptable(net.eval(), classes=classes, preprocessing=self.preprocessing)

    def score(self, model, domain):
        batches = self.test[0].split(BATCH)
        confidences, answers = torch.cat([model.predict(batch, domain) for batch in batches]).max(1)
        return {"score": self.script_score(lambda _: answers), "confidence": 100 * confidences.mean().item()}

    def script_score(self, predictor):
        images, labels = self.test
        return 100 * (predictor(images) == labels).float().mean().item()

    def shared_seconds(self):
        """The time of work that all its scripts need, and that is done only once."""
        return 0

    def normalised(self, images):
        mean, std = (
            torch.tensor(values).view(-1, 1, 1) for values in (self.preprocessing.mean, self.preprocessing.std)
        )
        return (images / 255 - mean) / std

    @torch.no_grad()
    def run(self, function, images):
        return torch.cat([function(self.normalised(batch)) for batch in images.split(BATCH)])

    def predictor(self, net):
        return lambda images: self.run(net.eval(), images).argmax(1)


class FineTuned(Classifier):
    """A network with batch norm, whose weights were all tuned briefly on the source."""

    side = 96

    def build(self, classes):
        return timm.create_model(self.name, pretrained=True, num_classes=classes)

    def trained(self):
        return self.tuned(*self.source, steps=100, all_weights=True)

    def tuned(self, images, labels, steps, all_weights):
        net = copy.deepcopy(self.net).train()
        head = set(net.get_classifier().parameters())
        norms = {
            weight for layer in net.modules() if isinstance(layer, nn.BatchNorm2d) for weight in layer.parameters()
        }
        body = [weight for weight in net.parameters() if weight not in head and (all_weights or weight in norms)]
        for weight in set(net.parameters()) - head - set(body):
            weight.requires_grad = False
        optimiser = torch.optim.Adam([{"params": body}, {"params": net.get_classifier().parameters()}])
        peaks = [5e-4, 1e-2] if all_weights else [1e-2, 3e-3]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peaks, total_steps=steps, pct_start=0.15)
        for _ in range(steps):
            rows = torch.randint(len(images), (min(BATCH, len(images)),))
            loss = F.cross_entropy(net(self.augmented(self.normalised(images[rows]))), labels[rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        return net

    def augmented(self, batch):
        """A shift of up to 8 pixels, and a mirror image half of the time."""
        top, left = torch.randint(17, (2,)).tolist()
        shifted = F.pad(batch, (8, 8, 8, 8), "reflect")[:, :, top : top + self.side, left : left + self.side]
        mirrored = torch.rand(len(batch)) < 0.5
        return torch.where(mirrored.view(-1, 1, 1, 1), shifted.flip(3), shifted)

    def adabn(self):
        net = copy.deepcopy(self.net)
        torch.optim.swa_utils.update_bn([self.normalised(self.pool[0])], net)
        return self.predictor(net)

    def loop(self, count, all_weights):
        images, labels = (part[:count] for part in self.pool)
        return self.predictor(self.tuned(images, labels, 40 if count <= 30 else 80, all_weights))

    def scripts(self, count):
        if not count:
            return {"AdaBN": self.adabn}
        return {"norms and head": partial(self.loop, count, False), "all weights": partial(self.loop, count, True)}


class ResNet(FineTuned):
    name = "resnet18.a1_in1k"


class MobileNet(FineTuned):
    name = "mobilenetv3_small_100.lamb_in1k"

    def trained(self):
        """timm starts this head with weights so large that their first gradients would undo the pretraining."""
        nn.init.zeros_(self.net.get_classifier().weight)
        return self.tuned(*self.source, steps=200, all_weights=True)


class ViT(Classifier):
    """A frozen transformer under a logistic regression. Its scripts share one pass over the source and the pool."""

    side = 112

    def __init__(self, site, folder):
        self.folder = folder
        super().__init__(site, folder)

    def build(self, classes):
        name = "vit_small_patch16_224.augreg_in21k_ft_in1k"
        return timm.create_model(name, pretrained=True, img_size=self.side, num_classes=classes)

    def features(self, images):
        return self.kept_features(images)["features"]

    def kept_features(self, images):
        file = self.folder / f"features-{hashlib.sha256(images.contiguous().numpy()).hexdigest()[:16]}.safetensors"
        if not file.exists():
            start = time.process_time()
            features = self.run(lambda batch: self.net.forward_features(batch)[:, 0], images)
            save_file({"features": features, "seconds": torch.tensor(time.process_time() - start)}, file)
        return load_file(file)

    def shared_seconds(self):
        return sum(self.kept_features(images)["seconds"].item() for images, _ in (self.source, self.pool))

    def regression(self, features, labels, weights=None):
        return LogisticRegression(C=0.1, max_iter=500).fit(features, labels, weights)

    def trained(self):
        head = self.regression(self.features(self.source[0]), self.source[1])
        self.net.head.weight.data = torch.from_numpy(head.coef_).float()
        self.net.head.bias.data = torch.from_numpy(head.intercept_).float()
        return self.net

    @torch.no_grad()
    def centroids(self):
        """Move the site's mean features to the source's, then take five rounds of nearest centroids."""
        pool = self.features(self.pool[0])
        centred = pool - pool.mean(0)
        classes = self.net.head(centred + self.features(self.source[0]).mean(0)).argmax(1)
        for _ in range(5):
            sums = torch.zeros_like(self.net.head.weight).index_add(0, classes, F.normalize(centred))
            classes = (centred @ F.normalize(sums).T).argmax(1)
        return lambda images: ((self.features(images) - pool.mean(0)) @ F.normalize(sums).T).argmax(1)

    def tent(self):
        """One epoch of entropy minimisation on the layer norms."""
        net = copy.deepcopy(self.net).requires_grad_(False)
        norms = nn.ModuleList(layer for layer in net.modules() if isinstance(layer, nn.LayerNorm)).requires_grad_()
        optimiser = torch.optim.Adam(norms.parameters(), 2e-3)
        for batch in self.pool[0].split(BATCH):
            loss = torch.distributions.Categorical(logits=net(self.normalised(batch))).entropy().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return self.predictor(net)

    def refit(self, count, recentre):
        """On the source's features and the site's labelled ones, each of which counts five times."""
        source = self.features(self.source[0])
        pool = self.features(self.pool[0])
        offset = source.mean(0) - pool.mean(0) if recentre else 0
        features = torch.cat([source, pool[:count] + offset])
        labels = torch.cat([self.source[1], self.pool[1][:count]])
        head = self.regression(features, labels, [1] * len(source) + [5] * (len(labels) - len(source)))
        return lambda images: torch.from_numpy(head.predict(self.features(images) + offset))

    def scripts(self, count):
        if not count:
            return {"centroids": self.centroids, "TENT": self.tent}
        return {"regression": partial(self.refit, count, False), "recentred": partial(self.refit, count, True)}

"""A new task with its own labels, metric and answers fits in one short file, and every command works with it."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import acclimate
from acclimate.data.labels import Codec
from acclimate.data.one_class import OneClass
from acclimate.tasks.parts import Display, named
from acclimate.tasks.records import GainScale, Metric

GRADES = ("sound", "mild", "moderate", "severe")


class Grades(Codec):
    """A grade by its name, in a folder or a list."""

    def encode(self, cells, classes, where, remembered=None):
        return OneClass().encode(cells, GRADES, where)


class GradeDisplay(Display):
    def texts(self, predictions, classes):
        return self.truths(grade_of(predictions), classes)

    def truths(self, labels, classes):
        return [GRADES[grade] for grade in labels.tolist()]


class Ordinal(acclimate.Task):
    """Output k is the logit that the grade is above k (Niu et al. 2016)."""

    name = "ordinal"
    codec = Grades()
    units: ClassVar = {"grades_off": Metric("Grades off", lower_is_better=True)}
    gain_scale = GainScale("grades")
    display = named(GradeDisplay)

    def loss(self, outputs, labels):
        return F.binary_cross_entropy_with_logits(outputs, (labels[:, None] > torch.arange(len(GRADES) - 1)).float())

    def predict(self, outputs):
        return outputs.sigmoid()

    def errors(self, outputs, labels):
        return (grade_of(self.predict(outputs)) - labels).abs().float()

    def metrics(self, predictions, labels):
        return {"grades_off": float((grade_of(predictions) - labels).abs().float().mean())}


def grade_of(predictions):
    return (predictions > 0.5).sum(1)


def test_ordinal_grades_are_read_learnt_scored_and_reported(tmp_path):
    """The base reads a grade from the brightness, and the site's photos are brighter by one grade."""
    net = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)).eval()
    net[-1].weight.data.fill_(20 / 3)
    net[-1].bias.data = -20 * torch.tensor([0.2, 0.4, 0.6])
    model = acclimate.Adaptable(net, example=torch.zeros(1, 3, 8, 8), task=Ordinal())
    torch.manual_seed(0)
    grades = torch.arange(40) % 4
    images = (0.3 + 0.2 * grades).view(-1, 1, 1, 1) + 0.04 * (torch.rand(40, 3, 8, 8) - 0.5)
    site = tmp_path / "site"
    for number, (image, grade) in enumerate(zip((255 * images).byte(), grades, strict=True)):
        (site / GRADES[grade]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(site / GRADES[grade] / f"{number}.png")

    assert acclimate.evaluate(model, site).metrics == {"grades_off": 0.75}
    result = acclimate.adapt(model, site, "site", report=tmp_path / "report.html")
    assert result.verdict == "helped"
    assert acclimate.evaluate(model, site, "site").metrics == {"grades_off": 0}
    predictions = acclimate.predict(model, site, "site")
    assert predictions.labels == [item.partition("/")[0] for item in predictions.items]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "grades_off" in page
    assert "moderate" in page

"""A teacher labels the site's images, and is passed over where it is of no use."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import detection, segmentation, write_images
from helpers.digits import hazy, score
from helpers.networks import pretrained
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Preprocessing
from acclimate.methods.auto import evidence
from acclimate.methods.auto.candidate import Step
from acclimate.methods.auto.teaching import agreement, trials
from acclimate.methods.teacher.running import _as_maps
from acclimate.tasks import task_for

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Stretch(nn.Module):
    """Undoes any change of brightness and contrast."""

    def forward(self, images):
        low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        return (images - low) / (high - low + 1e-6)


def robust(model, x, order=range(10), classes=None):
    """The model's own network behind a `Stretch`, with its outputs in that order."""
    net = copy.deepcopy(model.net)
    head = net.get_submodule(model.backbone.head)
    head.weight.data, head.bias.data = head.weight[list(order)], head.bias[list(order)]
    return Adaptable(nn.Sequential(Stretch(), net), example=x, classes=classes)


def uneven(images):
    """Each image has its own haze, which no one set of statistics can undo."""
    contrast = 0.15 + 0.5 * torch.rand(len(images), 1, 1, 1)
    return contrast * images + (1 - contrast) * torch.rand(len(images), 1, 1, 1)


def test_a_teacher_of_the_same_task_is_matched_by_name_and_beats_auto(pen):
    model, x, y = pen
    model.name_classes(WORDS, "the test")
    teacher = robust(model, x, range(9, -1, -1), [word.upper() for word in reversed(WORDS)])
    site = uneven(x)
    acclimate.adapt(model, site[:400], "alone", steps=60)
    result = acclimate.adapt(model, site[:400], teacher=teacher, steps=60)
    assert result.teacher.objection is None
    assert result.chosen.endswith("the teacher's labels")
    assert (result.verdict, result.before.metrics, result.evidence.labels) == ("unsure", {}, 0)
    assert score(model, site[400:], y[400:]) > score(model, site[400:], y[400:], "alone") + 0.03
    # Its answers were no labels, so the same images can still measure the adapter.
    (compared,) = acclimate.compare(model, (site[:400], y[:400]), ["target"]).adapters
    assert compared.verdict == "helped"


def test_it_sees_each_original_once_at_its_own_size(pen):
    model, x, _ = pen
    net = robust(model, x).net
    teacher = Adaptable(nn.Sequential(net[0], nn.AvgPool2d(2), net[1]), example=torch.zeros(1, 1, 16, 16))
    originals = hazy(nn.functional.interpolate(x[:60], 16))
    seen = []
    net[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    for count in (40, 40, 60):
        acclimate.adapt(model, originals[:count], teacher=teacher, effort="quick", replace=True)
    assert sum(shape[0] for shape in seen) == 60
    assert {shape[1:] for shape in seen} == {(1, 16, 16)}


@pytest.mark.parametrize(
    ("given", "objection"), [("nothing", trials.BY_CHANCE), ("source", trials.ON_SOURCE), ("labels", trials.ON_LABELS)]
)
def test_a_teacher_with_the_wrong_classes_is_passed_over(pen, given, objection):
    model, x, y = pen
    teacher = robust(model, x, [*range(1, 10), 0])
    labels = y[:200].where(torch.arange(200) < (12 if given == "labels" else 0), -1)
    source = (x[500:600], y[500:600]) if given == "source" else None
    result = acclimate.adapt(model, (hazy(x[:200]), labels), teacher=teacher, source=source, effort="quick")
    assert result.teacher.objection == objection
    assert result.teacher.tested_on == {"source": "source", "labels": "site"}.get(given)
    assert score(model, hazy(x), y) > 0.85


def test_a_feature_extractor_gets_its_classes_from_the_source(pen):
    model, x, y = pen
    teacher = robust(model, x, order=[0, 1])
    site = uneven(x[:400])
    result = acclimate.adapt(model, site, teacher=teacher, source=(x[600:], y[600:]), steps=60)
    assert (result.teacher.objection, result.teacher.images) == (None, 99)
    assert min(result.teacher.score, result.teacher.base) > 0.9
    assert score(model, site, y[:400]) > score(model, site, y[:400], "source") + 0.3


def test_features_that_say_nothing_are_passed_over(pen):
    model, x, _ = pen
    corner = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3), nn.Linear(3, 2))
    result = acclimate.adapt(model, hazy(x[:200]), teacher=Adaptable(corner, example=x), effort="quick")
    assert result.teacher.objection == trials.POOR_FEATURES


def test_a_narrow_mix_that_the_teacher_confirms_is_no_collapse(pen):
    model, x, y = pen
    mostly_threes = (y == 3) | (torch.arange(len(y)) % 100 == 0)
    site = uneven(x[mostly_threes])
    result = acclimate.adapt(model, site, teacher=robust(model, x), steps=60)
    # Without a teacher, these two would make it a collapse.
    assert result.after.commonest > (1 + result.before.commonest) / 2
    assert result.evidence.score < 0
    assert (result.teacher.objection, result.verdict) == (None, "unsure")
    assert score(model, site, y[mostly_threes]) > score(model, site, y[mostly_threes], "source") + 0.15


def test_with_labels_the_teacher_votes_and_the_labels_measure(pen):
    model, x, y = pen
    site = uneven(x)
    data = site[:300], y[:300].where(torch.arange(300) < 20, -1)
    acclimate.adapt(model, data, "alone", steps=60)
    result = acclimate.adapt(model, data, teacher=robust(model, x), steps=60)
    assert (result.teacher.objection, result.teacher.images, result.evidence.labels) == (None, 20, 20)
    assert result.teacher.score > result.teacher.base
    assert score(model, site[300:], y[300:]) > score(model, site[300:], y[300:], "alone")


def test_labels_are_renumbered_by_hand():
    classes = torch.tensor([2, 0])
    assert task_for("segmentation").annotations.renumbered(torch.tensor([[0, 1, 2]]).byte(), classes).tolist() == [
        [1, 255, 0]
    ]
    boxes = torch.tensor([[0, 0, side, side, 1, number] for number, side in enumerate([0.25, 0.5, 1])])
    assert task_for("detection").annotations.renumbered(boxes, classes)[:, [2, 5]].tolist() == [[0.25, 1], [1, 0]]


def test_patches_leave_out_the_class_and_register_tokens():
    assert _as_maps(torch.arange(21.0).view(1, 21, 1))[0, 0].equal(torch.arange(5.0, 21).view(4, 4))
    assert _as_maps(torch.zeros(1, 1, 8)) is None


class Positive(nn.Module):
    """Turns a negative of `segmentation.scenes` back."""

    def forward(self, images):
        return torch.where(images.mean((1, 2, 3), keepdim=True) > 0.5, 1 - images, images)


@pytest.mark.parametrize("labels", [0, 4])
@pytest.mark.parametrize("kind", ["segmenter", "features"])
def test_a_segmenter_learns_negatives_from_a_teacher(kind, labels):
    model = segmentation.by_colour(classes=segmentation.CLASSES)
    images, masks = segmentation.scenes(16)
    if kind == "segmenter":
        net = nn.Sequential(Positive(), segmentation.by_colour().net)
        teacher = Adaptable(net, example=images[:1], classes=segmentation.CLASSES, task="segmentation")
    else:
        net = nn.Sequential(Positive(), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
        teacher = Adaptable(net, preprocessing=Preprocessing(size=(12, 16)))
    data = 255 - images, masks.index_fill(0, torch.arange(labels, len(masks)), 255)
    source = segmentation.scenes(16, seed=1)
    result = acclimate.adapt(model, data, teacher=teacher, source=source, steps=40, precision="fp32")
    assert result.teacher.objection is None
    assert acclimate.evaluate(model, (255 - images, masks), "target").metrics["mean_iou"] > 0.9


@pytest.mark.parametrize("blind", [False, True])
def test_without_a_source_a_segmenters_own_masks_test_a_feature_extractor(blind):
    model = segmentation.by_colour(classes=segmentation.CLASSES)
    net = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    net[0].weight.data.fill_(not blind)
    teacher = Adaptable(net, preprocessing=Preprocessing(size=(12, 16)))
    result = acclimate.adapt(model, segmentation.scenes(16)[0], teacher=teacher, steps=2)
    assert (result.teacher.objection == trials.BY_CHANCE) == blind


def test_a_detector_learns_a_teachers_boxes():
    images, targets = detection.scenes(24)
    images[:, 1] //= 2
    model = detection.own_detector()
    teacher = detection.own_detector(size=64)
    teacher.net.norm.weight.data[1] = 2
    result = acclimate.adapt(model, images, teacher=teacher, steps=30, statistics="stored")
    assert result.chosen.endswith("the teacher's labels")
    before, after = (acclimate.evaluate(model, (images, targets), name).metrics for name in ("source", "target"))
    assert (before["map_50"], after["map_50"]) == (0.5, 1)


def test_a_teacher_that_fails_only_at_the_site_is_passed_over():
    """It is the base itself, and finds nothing in the dark."""
    images, targets = detection.scenes(24)
    model, teacher = (detection.own_detector() for _ in range(2))
    result = acclimate.adapt(model, images // 2, teacher=teacher, source=detection.scenes(24, seed=1), steps=30)
    assert result.teacher.objection == trials.LOSES_ANSWERS
    assert acclimate.evaluate(model, (images // 2, targets), "target").metrics["map_50"] > 0.9


def test_a_taught_detector_that_scores_only_slightly_lower_is_passed_over(monkeypatch):
    monkeypatch.setattr(evidence, "score", lambda _, candidate: 0.69 if candidate.step is Step.TEACHER else 0.7)
    images, _ = detection.scenes(24)
    images[:, 1] //= 2
    teacher = detection.own_detector(size=64)
    teacher.net.norm.weight.data[1] = 2
    result = acclimate.adapt(detection.own_detector(), images, teacher=teacher, steps=30, statistics="stored")
    assert result.teacher.objection == trials.LOSES_ANSWERS


def test_a_regressor_learns_a_teachers_values():
    x = torch.randn(200, 3)
    nets = [nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).eval() for _ in range(2)]
    nets[1][1] = copy.deepcopy(nets[0][1])
    nets[1][0].bias.data += 0.2 * nets[1][1].weight[0].sign()
    model, teacher = (Adaptable(net, example=x, task="regression") for net in nets)
    acclimate.adapt(model, x, teacher=teacher, steps=60, precision="fp32")
    errors = [(model.predict(x, name) - teacher.predict(x)).abs().mean() for name in ("source", "target")]
    assert errors[1] < errors[0] / 3
    with pytest.raises(InputError, match="only by training"):
        acclimate.adapt(model, x, "quick", teacher=teacher, effort="quick")


def test_what_cannot_teach_is_refused(pen):
    model, x, _ = pen
    detector = detection.own_detector()
    with pytest.raises(InputError, match="does not give 'red', 'green'"):
        acclimate.adapt(detector, detection.scenes(8)[0], teacher=model)
    with pytest.raises(InputError, match="Only auto"):
        acclimate.adapt(model, x, teacher=model, method="adabn")
    with pytest.raises(InputError, match="prompt goes with"):
        acclimate.adapt(model, x, teacher=model, prompt="a {}")
    assert model.domains == ("source",)


def test_on_the_command_line_a_clip_takes_the_models_names_and_the_prompt(cli, pen, tmp_path):
    from helpers.hub import publish_towers

    clip = publish_towers(tmp_path / "clip", "CLIP")
    model, x, _ = pen
    np.savez("site.npz", images=hazy(x[:40]))
    line = "adapt base site.npz --net helpers.digits:ten_outputs --effort quick --out a --report a.html --teacher"
    model.save("base")
    assert "needs class names in words" in cli(line, clip, code=2).err
    Path("words.txt").write_text("\n".join(WORDS))
    assert "was not used" in cli(line, clip, "--classes", "words.txt", "--prompt", "the digit {}").out
    assert model.load_adapter("a") == "a"
    model.classes = tuple(WORDS)
    model.save("base")
    assert "names its classes already" in cli(line, clip, "--classes", "words.txt", code=2).err
    assert "has no {}" in cli(line, clip, "--prompt", "a digit", code=2).err
    assert "was not used" in cli(line, clip, "--prompt", "the digit {}").out
    assert "was not used" in Path("a.html").read_text(encoding="utf-8")
    assert "also an input" in cli(line, "a", code=2).err


def test_siglips_own_weights_know_sketches_by_their_names(real_data):
    folders = sorted((real_data / "pacs/sketch").glob("*"))
    if not folders:
        pytest.skip("ACCLIMATE_DATA has no pacs")
    names = [folder.name.upper() for folder in folders]
    model = pretrained("hf:google/siglip-base-patch16-224", classes=names, prompt="A sketch of a {}")
    answers = [acclimate.predict(model, min(folder.iterdir())).labels[0] for folder in folders]
    assert answers == names


def test_sites_are_made_again_for_another_teacher(pen, tmp_path):
    model, x, _ = pen
    write_images(tmp_path / "sites/a", [f"{number}.png" for number in range(12)])
    teachers = [robust(model, x), robust(model, x), robust(model, x, order=[0, 1])]
    rows = [
        acclimate.adapt_sites(model, tmp_path / "sites", tmp_path / "out", teacher=teacher, effort="quick")[0]
        for teacher in teachers
    ]
    assert [row["status"] for row in rows] == ["adapted", "kept", "adapted"]


def objection(classes, logits, colours=None, sureness=9):
    probabilities = (sureness * nn.functional.one_hot(classes, logits.shape[1]).float()).softmax(1)
    return agreement.objection(probabilities, [logits], torch.empty(len(logits), 0) if colours is None else colours)


def test_a_model_that_gives_every_image_one_class_can_still_support_a_teacher():
    """Each class's log-probability takes two values equally often, so they stand at +1 and −1."""
    logits, classes = torch.tensor([[5.0, 0], [3.0, 0]]).repeat(4, 1), torch.tensor([0, 1]).repeat(4)
    assert agreement.support(logits, torch.empty(8, 0)).flatten().tolist() == pytest.approx(
        [1, -1, -1, 1] * 4, abs=1e-4
    )
    assert objection(classes, logits) is None
    assert objection(1 - classes, logits) == trials.BY_CHANCE
    assert objection(torch.zeros(8).long(), logits) == trials.UNINFORMATIVE


def test_a_teacher_that_hardly_tells_images_apart_is_passed_over():
    """H(0.7, 0.3) = 0.611 and H(0.75, 0.25) = 0.562, which leave 12 % and 19 % of ln 2 as information."""
    assert not agreement.is_informative(torch.tensor([[0.7, 0.3], [0.3, 0.7]]))
    assert agreement.is_informative(torch.tensor([[0.75, 0.25], [0.25, 0.75]]))
    classes = torch.arange(40) % 2
    assert objection(classes, nn.functional.one_hot(classes).float(), sureness=0.2) == trials.UNINFORMATIVE


def test_a_teacher_that_shares_only_the_models_response_to_brightness_is_passed_over():
    brightness = torch.linspace(0, 1, 200)[:, None]
    logits = brightness * torch.tensor([-1, 1]) + 0.3 * torch.randn(200, 2)
    classes = (brightness[:, 0] > 0.5).long()
    assert objection(classes, logits) is None
    assert objection(classes, logits, brightness.repeat(1, 3)) == trials.BY_CHANCE


def test_a_teacher_that_swaps_similar_classes_is_passed_over():
    """The model knows ten pairs of classes, and ranks each image's twin class second."""
    classes = torch.arange(400) % 20
    own, twin = (nn.functional.one_hot(names).float() for names in (classes, classes ^ 1))
    assert objection(classes, 3 * own + twin) is None
    assert objection(classes ^ 1, 3 * own + twin) == trials.OTHER_NAMES
    assert agreement.under_best_names(torch.tensor([[1.0, 2], [1, 3], [4, 0]]), torch.tensor([0, 0, 1])) == 3


@pytest.mark.parametrize("seed", range(5))
def test_an_untrained_teacher_is_passed_over(pen, seed):
    model, x, _ = pen
    torch.manual_seed(seed)
    untrained = Adaptable(nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), example=x)
    result = acclimate.adapt(model, uneven(x), teacher=untrained, effort="quick")
    assert result.teacher.objection == trials.UNINFORMATIVE


def test_a_teacher_of_inputs_that_are_not_images_needs_no_colours(pen):
    model, x, _ = pen
    rows = x.flatten(1)
    student, teacher = (
        Adaptable(nn.Sequential(nn.Unflatten(1, (1, 8, 8)), net), example=rows)
        for net in (model.net, robust(model, x).net)
    )
    result = acclimate.adapt(student, uneven(x[:400]).flatten(1), teacher=teacher, steps=60)
    assert result.teacher.objection is None


def test_a_regressor_passes_over_a_teacher_that_only_slightly_follows_it():
    """Their values have a correlation of 0.2, which a t-test finds. Errors fall by 1 − √0.8 = 11 %."""
    x = torch.randn(2000, 2)
    nets = [nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1, bias=False)).eval() for _ in range(2)]
    nets[0][1].weight.data = torch.tensor([[1.0, 0]])
    nets[1][1].weight.data = torch.tensor([[0.2, 0.98]])
    model, teacher = (Adaptable(net, example=x, task="regression") for net in nets)
    result = acclimate.adapt(model, x, teacher=teacher, steps=60, precision="fp32")
    assert result.teacher.objection == trials.BY_CHANCE
    assert (model.predict(x, "target") - x[:, :1]).abs().mean() < 0.1

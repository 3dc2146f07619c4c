"""`check`, and the tests for misreadings that the other commands share with it."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import PRINTED, small_net, write_images
from PIL import Image
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.datasets.rendered import render
from acclimate.evaluation.pairing import mispairing
from acclimate.support.readings import Reading


@pytest.fixture(scope="module")
def digits():
    images, labels = render(200, 1)[:2]
    return torch.as_tensor(images) / 255, torch.as_tensor(labels)


def swapped(labels):
    return torch.tensor([0, 1, 2, 7, 4, 5, 6, 3, 8, 9])[labels]


def answers(*cells):
    return Counter({(true, answer): count for true, answer, count in cells})


def test_sound_data_has_no_problem_and_every_reading_has_an_origin(model, digits):
    result = acclimate.check(model, digits)
    assert result.problems == []
    assert (result.images, result.labelled) == (200, 200)
    assert result.metrics["accuracy"] == acclimate.evaluate(model, digits).accuracy
    assert {"task", "classes", "input size", "normalisation"} <= {reading.name for reading in result.readings}
    assert {reading.origin for reading in result.readings} <= {"given", "declared", "proven", "default"}


COMMANDS = {
    "evaluate": acclimate.evaluate,
    "profile": acclimate.profile,
    "adapt": lambda model, data: acclimate.adapt(model, data, steps=1),
    "compare": lambda model, data: (model.add("site"), acclimate.compare(model, data)),
    "train": lambda model, data: acclimate.train(data, model, steps=1),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_images_that_a_loader_has_normalised_stop_a_command(command, digits):
    images, labels = digits
    net = small_net(10)
    torch.optim.swa_utils.update_bn([images], net)
    model = Adaptable(net, preprocessing=acclimate.Preprocessing(size=32))
    with pytest.raises(InputError, match=r"normalis.*--no-check"):
        COMMANDS[command](model, (2 * images - 1, labels))


def test_a_network_that_standardises_each_image_may_get_them_normalised(model, digits):
    images, labels = digits
    assert acclimate.evaluate(model, (2 * images - 1, labels)).accuracy == acclimate.evaluate(model, digits).accuracy


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"train"}))
def test_swapped_classes_stop_a_command(command, model, digits):
    images, labels = digits
    with pytest.raises(InputError, match="'3' as '7', '7' as '3'"):
        COMMANDS[command](model, (images, swapped(labels)))


@pytest.mark.parametrize(("sample", "problems"), [("", 1), ("disagreements seed 0", 0)])
def test_a_base_that_is_wrong_on_a_sheet_of_disagreements_shows_no_swap(model, digits, tmp_path, sample, problems):
    images, labels = digits
    rows = ["file,label,sample"]
    for row in (swapped(labels) != labels).nonzero().flatten():
        Image.fromarray((255 * images[row]).byte().permute(1, 2, 0).numpy()).save(tmp_path / f"{row}.png")
        rows.append(f"{row}.png,{swapped(labels)[row]},{sample}")
    (tmp_path / "sheet.csv").write_text("\n".join(rows))
    assert len(acclimate.check(model, Data(tmp_path, labels=tmp_path / "sheet.csv")).problems) == problems


def test_the_user_can_overrule(model, digits):
    images, labels = digits
    assert acclimate.evaluate(model, Data((images, (labels + 1) % 10), check=False)).accuracy < 0.1


@pytest.mark.parametrize(
    "shift",
    [lambda x: 0.2 * x, lambda x: 1 - x, lambda x: x**3, lambda x: 0.5 + 0.2 * x, lambda x: x.rot90(1, (2, 3))],
    ids=["dark", "inverted", "gamma", "fog", "turned"],
)
def test_a_shift_is_no_problem(shift, model, digits):
    images, labels = digits
    assert acclimate.check(model, (shift(images), labels)).problems == []


def test_noise_that_leaves_the_range_is_no_problem(model, digits):
    assert acclimate.check(model, Data(digits, noise="gaussian:0.3")).problems == []


def test_a_network_without_statistics_is_held_against_its_example_unless_that_is_a_dummy(digits):
    images, _ = digits
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))
    (problem,) = acclimate.check(Adaptable(net, example=4 * images[:8] - 2), images).problems
    assert "only one of them is normalised" in problem
    assert acclimate.check(Adaptable(net, example=torch.randn(1, 3, 32, 32)), images).problems == []


def test_labels_in_the_order_of_text_show_with_one_image_a_class():
    classes = [str(number) for number in range(12)]
    as_text = sorted(classes)
    confusion = answers(*((true, as_text.index(name), 1) for true, name in enumerate(classes)))
    assert mispairing(confusion, classes).startswith("17% of the answers are right, and 100% if the outputs follow")


def test_classes_that_merge_are_a_shift_and_no_wrong_order():
    assert mispairing(answers((0, 0, 20), (1, 0, 20), (2, 0, 20), (3, 0, 20), (4, 0, 20)), "abcde") is None
    assert mispairing(answers((0, 1, 3), (1, 0, 3)), "ab") is None  # too few to tell
    assert "'a' as 'b', 'b' as 'a'" in mispairing(answers((0, 1, 4), (1, 0, 4)), "ab")


def test_the_command_lists_readings_and_problems_and_exits_with_3(cli, digits, tmp_path):
    images, labels = digits
    np.savez("right.npz", images=images, labels=labels)
    np.savez("wrong.npz", images=images, labels=swapped(labels))
    sound = cli(f"check {PRINTED} right.npz --json").json
    assert sound["problems"] == []
    assert {"name", "value", "origin"} <= sound["readings"][0].keys()
    assert "Problem: The network tells" in cli(f"check {PRINTED} wrong.npz --report page.html", code=3).out
    assert (tmp_path / "page.html").read_text().count("<img") >= 12
    cli(f"eval {PRINTED} wrong.npz", code=2)
    cli(f"eval {PRINTED} wrong.npz --no-check")


def test_labels_that_fit_no_class_are_a_problem_and_the_page_keeps_names_as_text(model, tmp_path):
    write_images(tmp_path / "site", [f"<b>cat/{number}.png" for number in range(3)] + ["dog/1.png"])
    result = acclimate.check(model, tmp_path / "site", report=tmp_path / "page.html")
    assert "<b>cat" in result.problems[0]
    assert (result.images, result.labelled) == (4, 0)
    assert "<b>" not in (tmp_path / "page.html").read_text()


def test_a_question_that_the_images_leave_open_is_a_problem(model, tmp_path):
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)).save(tmp_path / "frame.png")
    (problem,) = acclimate.check(model, tmp_path, report=tmp_path / "page.html").problems
    assert "--range" in problem


def test_a_saved_model_does_not_name_the_files_that_settled_a_reading(model, tmp_path):
    model.remember({"range": Reading(name="range", value=[0, 4095], origin="declared", basis="/home/ward-3/1.dcm")})
    model.save(tmp_path / "model")
    assert b"ward-3" not in (tmp_path / "model").read_bytes()
    assert acclimate.load(tmp_path / "model").readings["range"].value == [0, 4095]

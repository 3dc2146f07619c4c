"""`check`, and the tests for misreadings that the other commands share with it."""

from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import PRINTED, small_net, write_images
from PIL import Image
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.data.preprocessing import conform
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


def test_a_wrong_normalisation_is_named_first_with_the_values_to_use(digits):
    images = torch.rand(32, 3, 8, 8) * torch.rand(32, 3, 1, 1)
    net = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.Linear(192, 3))
    net((images - 0.5) / 0.5)
    (problem,) = acclimate.check(Adaptable(net.eval(), preprocessing=acclimate.Preprocessing(size=8)), images).problems
    assert problem.startswith("The normalisation is wrong. Give mean = [0.5] and std = [0.5] in --preprocessing.")


def test_a_mean_of_zero_for_each_channel_is_no_normalisation():
    images = 0.6 + 0.2 * torch.rand(32, 3, 8, 8) * torch.rand(32, 3, 1, 1)
    net = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.Linear(192, 3))
    net((images - images.mean()) / images.std())
    plain = acclimate.Preprocessing(size=8, mean=(0, 0, 0), std=(1, 1, 1))
    (problem,) = acclimate.check(Adaptable(net.eval(), preprocessing=plain), images).problems
    assert problem.endswith("when normalised by their own mean and std.")


def test_a_wrong_normalisation_is_found_in_floats_that_bicubic_resizing_takes_out_of_range():
    images = (torch.rand(32, 3, 4, 4) < 0.3).float()
    bicubic = acclimate.Preprocessing(size=8, interpolation="bicubic")
    resized = conform(images, bicubic)
    assert resized.min() < 0
    net = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.Linear(192, 3))
    net((resized - 0.5) / 0.5)
    (problem,) = acclimate.check(Adaptable(net.eval(), preprocessing=bicubic), images).problems
    assert problem.startswith("The normalisation is wrong. Give mean = [0.5] and std = [0.5] in --preprocessing.")


def test_a_test_that_cannot_run_is_named_and_the_page_is_not_green(model, digits, tmp_path):
    plain = Adaptable(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), preprocessing=acclimate.Preprocessing(size=8))
    result = acclimate.check(plain, torch.rand(16, 3, 8, 8), report=tmp_path / "page.html")
    assert (result.problems, len(result.untested)) == ([], 1)
    assert "Not every test could run" in (tmp_path / "page.html").read_text()
    assert acclimate.check(model, digits).untested == []


@pytest.fixture
def checkpoint(tmp_path):
    """As timm's script saves it, with the class names that people add."""
    net = pytest.importorskip("timm").create_model("test_resnet", num_classes=3)
    args = Namespace(img_size=None, input_size=[3, 48, 40], mean=[0.4, 0.5, 0.6], std=[0.2] * 3, interpolation="")
    torch.save({"state_dict": net.state_dict(), "args": args, "class_to_idx": {"b": 1, "c": 0, "a": 2}}, tmp_path / "w")
    return tmp_path / "w"


def test_what_a_checkpoint_records_is_used(checkpoint):
    model = acclimate.load("timm:test_resnet", weights=checkpoint)
    assert (model.classes, model.preprocessing.size) == (("c", "b", "a"), (48, 40))
    assert model.preprocessing.mean == (0.4, 0.5, 0.6)
    origins = [model.readings[name].origin for name in ("classes", "input size", "normalisation", "resizing")]
    assert origins == ["declared", "declared", "declared", "default"]
    with pytest.raises(InputError, match="was trained with the order c, b"):
        acclimate.load("timm:test_resnet", weights=checkpoint, classes=["a", "b", "c"])


def test_a_normalisation_that_contradicts_the_declared_one_is_a_problem(checkpoint):
    other = acclimate.Preprocessing(size=32, mean=(0,), std=(1,))
    model = acclimate.load("timm:test_resnet", weights=checkpoint, preprocessing=other)
    (problem,) = acclimate.check(model, torch.rand(8, 3, 32, 32)).problems
    assert "contradicts the checkpoint, which declares mean = [0.4, 0.5, 0.6]" in problem


@pytest.mark.parametrize("hidden", [[], [nn.Linear(96, 96), nn.ReLU()]])
def test_a_head_that_is_a_sequential_is_read_or_trained_anew(tmp_path, hidden):
    net = pytest.importorskip("timm").create_model("test_resnet")
    net.fc = nn.Sequential(nn.Dropout(), *hidden, nn.Linear(96, 2))
    torch.save(net.state_dict(), tmp_path / "w")
    model = acclimate.load("timm:test_resnet", weights=tmp_path / "w", size=32)
    images = torch.rand(8, 3, 32, 32)
    if hidden:
        with pytest.raises(InputError, match="train --head-only"):
            model.predict(images)
        model = acclimate.train(Data((images, torch.arange(8) % 2), check=False), model, head_only=True, steps=1)
    assert model.predict(images).shape == (8, 2)
    assert torch.equal(model.net.fc.weight, net.fc[-1].weight) != bool(hidden)


def test_bytes_do_not_go_unnormalised_into_a_network_whose_example_was_normalised(digits):
    model = Adaptable(small_net(), example=(digits[0][:8] - 0.5) / 0.25)
    with pytest.raises(InputError, match="example was normalised"):
        acclimate.predict(model, (255 * digits[0]).byte())

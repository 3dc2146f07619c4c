"""Binary, multi-label, regression and the user's own task, from their equations to the command line."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small_net, write_images
from helpers.digits import CASES, hazy, plain_net, trained
from PIL import Image
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.engine.inputs import load_inputs
from acclimate.tasks import Inputs, task_for

NAN = math.nan


# A task, its labels from the digit, its number of outputs, and its leading metric.


def three_outputs():
    return plain_net(3)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_each_task_regains_most_of_a_real_loss(case, labelled, tmp_path):
    model, x, y = trained(case)
    name, metric = f"haze {labelled}", CASES[case][-1]
    site = (hazy(x[:500]), y[:500])
    acclimate.adapt(model, site, name, unlabelled=not labelled, steps=100, report=tmp_path / "page.html")
    clean, before, after = (
        acclimate.evaluate(model, (images[500:], y[500:]), domain).metrics[metric]
        for images, domain in ((x, "source"), (hazy(x), "source"), (hazy(x), name))
    )
    assert abs(clean - before) > 0.1
    assert (after - before) / (clean - before) > 0.8
    assert ("Fixed images" if labelled else "Changed images") in (tmp_path / "page.html").read_text(encoding="utf-8")

    acclimate.export(model, tmp_path / "served.pt2", name)
    served = torch.export.load(tmp_path / "served.pt2").module()
    torch.testing.assert_close(model.task.predict(served(x[:5])), model.predict(x[:5], name))


def test_equations_by_hand():
    third = math.log(3)  # the logit of 0.75
    binary, multiple, regression = map(task_for, ("binary", "multi-label", "regression"))
    assert binary.predict(torch.tensor([[third]]))[0].tolist() == pytest.approx([0.25, 0.75])
    assert binary.loss(torch.tensor([[third]]), torch.tensor([0])) == pytest.approx(math.log(4))
    outputs = torch.tensor([[third, 0.0, 9.0]])
    assert multiple.loss(outputs, torch.tensor([[0, 1, NAN]])) == pytest.approx(math.log(8) / 2)
    assert multiple.uncertainty(torch.zeros(1, 3)) == pytest.approx(math.log(2))
    first, second = torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]]), torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 0]])
    assert multiple.agreement(first, second).tolist() == pytest.approx([1 / 3, 1])
    assert regression.loss(torch.tensor([[1.0, 5], [2, 7]]), torch.tensor([[-1, NAN], [2, 6]])) == pytest.approx(1)


def test_metrics_by_hand():
    def metrics(task, outputs, labels):
        scoring = task_for(task).scoring
        return scoring.score(scoring.stats(outputs, labels))

    scores = torch.tensor([0.9, 0.6, 0.4, 0.2])
    labels = torch.tensor([1, 0, 1, 1])
    found = metrics("binary", scores.logit()[:, None], labels)
    assert found == pytest.approx({"accuracy": 0.25, "balanced_accuracy": 1 / 6, "auroc": 1 / 3})
    found = metrics("multi-label", scores.logit()[:, None], labels[:, None].float())
    assert found == pytest.approx({"mean_average_precision": (1 + 2 / 3 + 3 / 4) / 3, "f1": 0.4})
    assert task_for("multi-label").scoring.leading_metric(
        {"outputs": scores[:, None], "labels": labels[:, None].float()}
    ) == pytest.approx(29 / 36)
    found = metrics("regression", torch.tensor([[1.0], [2]]), torch.tensor([[4.0], [-2]]))
    assert found == pytest.approx({"mae": 3.5, "rmse": 12.5**0.5})


def test_one_output_is_binary_however_it_ends():
    x = torch.rand(5, 1, 8, 8)
    net = plain_net().eval()
    for ending in ([], [nn.Flatten(0)], [nn.Sigmoid()]):
        model = Adaptable(nn.Sequential(*net, *ending), example=x, classes=["cracked"])
        assert (model.task.name, model.classes) == ("binary", ("not cracked", "cracked"))
        torch.testing.assert_close(model.predict(x)[:, 1], net(x)[:, 0].sigmoid())
    assert acclimate.evaluate(model, (x, torch.ones(5))).metrics["auroc"] is None
    bounded = Adaptable(nn.Sequential(*net, nn.Sigmoid()), example=x, task="regression")
    torch.testing.assert_close(bounded.predict(x), net(x).sigmoid())


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("multi-label", "file,labels\na.png,cat;Emu\nb.png,none\nc.png,", [[1, 0, 1], [0, 0, 0], [NAN] * 3]),
        ("multi-label", 'file,tags\na.png,"cat, dog"\nb.png,dog\nc.png,2', [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
        ("multi-label", "emu;File;cat;Dog;note\n1;a.png;0;-1;x\nTRUE;b.png;1;;", [[0, NAN, 1], [1, NAN, 1], [NAN] * 3]),
        ("regression", "file;dog;cat;emu\na.png;2,5;-1;NA\nc.png;1e3;0;7", [[-1, 2.5, NAN], [NAN] * 3, [0, 1000, 7]]),
        ("regression", "a.png 1 2 3\nb.png -1.5 0 0", [[1, 2, 3], [-1.5, 0, 0], [NAN] * 3]),
    ],
)
def test_label_lists(tmp_path, task, text, expected):
    model = Adaptable(small_net(), example=torch.zeros(1, 3, 8, 8), classes=["cat", "dog", "emu"], task=task)
    (tmp_path / "list.csv").write_text(text)
    data = Data(write_images(tmp_path / "in", ["a.png", "b.png", "c.png"]), labels=tmp_path / "list.csv")
    labels = load_inputs(model, data, labelled=None, seed=0).labels
    torch.testing.assert_close(labels, torch.tensor(expected).float(), equal_nan=True)


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", [[1, 1, 0]] * 2, "Is the task multi-label"),
        ("classification", [0.5, 1.5], "Is it regression"),
        ("multi-label", [[1.0, 2.0, 0.0]] * 2, "zeros and ones, not 2"),
        ("regression", [1.0, 2.0], "1 values for 3 outputs"),
        ("regression", [[1, 2, math.inf]] * 2, "not a finite number"),
    ],
)
def test_labels_of_another_task_are_refused(task, labels, message):
    x = torch.rand(2, 3, 8, 8)
    with pytest.raises(InputError, match=message):
        acclimate.evaluate(Adaptable(small_net(), example=x, task=task), (x, np.array(labels)))


@pytest.mark.parametrize(("case", "method"), [("regression", "tent"), ("multi-label", "infomax"), ("own", "shot")])
def test_a_method_that_makes_no_sense_says_so(case, method):
    model, x, _ = trained(case)
    with pytest.raises(InputError, match=f"{method} needs .* makes no sense for the task .* Use supervised, auto"):
        acclimate.adapt(model, x, method=method)
    with pytest.raises(InputError, match="makes no sense"):
        acclimate.Online(model, method="eata")


@pytest.mark.parametrize("case", CASES)
def test_every_method_that_suits_a_task_trains_it(case):
    from acclimate.methods import METHODS, base

    original, x, y = trained(case)
    for name, method in METHODS.items():
        if method.suits(original.task) and isinstance(method.run, base.Recipe):
            model, source = original.bare(), (x[:64], y[:64]) if method.source == "required" else None
            acclimate.adapt(model, (0.8 * x[:64], y[:64]), method=name, source=source, steps=2, statistics="stored")
            assert not torch.equal(model["target"][1].weight, model.net[1].weight), name


@pytest.mark.parametrize("case", CASES)
def test_the_command_line_remembers_the_task(cli, case):
    model, x, y = trained(case)
    model.bare().save("base")
    Path("site").mkdir()
    for row, image in enumerate(hazy(x[:100])):
        Image.fromarray((255 * image[0]).byte().numpy()).save(f"site/{row}.png")
    cells = y[:100].reshape(100, -1).double().tolist()
    Path("list.csv").write_text(
        "".join(f"{row}.png,{','.join(map('{:g}'.format, v))}\n" for row, v in enumerate(cells))
    )
    own = "--net test_tasks:three_outputs" if case == "multi-label" else "--net helpers.digits:plain_net"
    if case == "own":
        assert "--task helpers.digits:Hinge" in cli(f"eval base site {own}", code=2).err
        own += " --task helpers.digits:Hinge"
    metric = CASES[case][-1]

    assert (
        "on 100 labelled images, cross-validated"
        in cli(f"adapt base site --labels list.csv --steps 60 --out a {own}").out
    )
    before, after = (
        cli(f"eval base site --labels list.csv --json {own} {flag}").json["metrics"][metric]
        for flag in ("", "--adapter a")
    )
    assert (after < before) if metric == "mae" else (after > before)
    assert "on 100 images" in cli(f"eval base site --labels list.csv {own}").out
    cli(f"predict base site --adapter a --out guesses.csv {own}")
    assert len(list(csv.DictReader(Path("guesses.csv").read_text().splitlines()))) == 100
    again = cli(f"eval base site --adapter a --labels guesses.csv --json {own}").json["metrics"][metric]
    assert again == pytest.approx(0 if metric == "mae" else 1, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "cells", "classes"),
    [
        ("binary", ["ok", "torn"], ("ok", "torn")),
        ("multi-label", ["a|b", "c"], tuple("abc")),
        ("regression", [1.5, 2], ("0",)),
    ],
)
def test_train_takes_a_task(cli, tmp_path, task, cells, classes):
    write_images(tmp_path / "in", ["a.png", "b.png"])
    Path("list.csv").write_text(f"file,label\na.png,{cells[0]}\nb.png,{cells[1]}\n")
    cli(f"train in --labels list.csv --net digit-4 --task {task} --inputs photos --steps 2 --out base")
    cli("train in --labels list.csv --net base --head-only --steps 2 --out again")
    model = acclimate.load("again")
    assert (model.task.name, model.inputs.kind, model.classes) == (task, "photos", classes)


def test_named_features_reach_objectives_and_the_file(tmp_path):
    class Spy(acclimate.objectives.Objective):
        def forward(self, passes):
            seen.append((passes["a"].features, model["a"][:2](passes.images("a")).mean((2, 3))))
            return {"any": passes["a"].logits.sum()}

    net, seen = small_net(), []
    net[2].inplace = True
    Adaptable(net, example=torch.zeros(1, 3, 8, 8), features="1").save(tmp_path / "model")
    model = acclimate.load(tmp_path / "model", net)
    model.add("a")
    acclimate.fit(model, {"a": torch.rand(4, 3, 8, 8)}, [Spy("a")], steps=1, statistics="stored", precision="fp32")
    torch.testing.assert_close(*seen[0])
    with pytest.raises(InputError, match="no layer 'pool'"):
        Adaptable(net, example=torch.zeros(1, 3, 8, 8), features="pool")


def test_each_kind_of_input_keeps_what_carries_its_label():
    tone = torch.zeros(16, 1, 32, 32)
    tone[:, :, 5] = 1
    assert (Inputs.of((1, 32, 32), "spectrograms").perturb(tone).mean(3).argmax(2) == 5).all()
    assert (Inputs.of((1, 32, 32)).perturb(tone).mean(3).argmax(2) != 5).any()
    assert torch.equal(Inputs.of((1, 32, 32), "signals").perturb(tone), tone)
    assert [Inputs.of(shape).kind for shape in ((3, 96, 96), (3, 95, 200), (7,))] == ["photos", "glyphs", "signals"]
    with pytest.raises(InputError, match="cannot be photos"):
        Inputs.of((7,), "photos")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["(3.25)", "1"], "may be negative"), (["1,200", "950"], "thousands"), (["1,200", "−0,5"], [1.2, -0.5])],
)
def test_a_number_with_two_readings_is_refused(cells, expected):
    codec = task_for("regression").codec
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            codec.encode(cells, ["0"], "labels.csv")
    else:
        assert codec.encode(cells, ["0"], "labels.csv")[:, 0].tolist() == pytest.approx(expected)

"""Losses against values worked out by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers.objectives import GLYPHS, branch, losses, run
from torch import nn

from acclimate.backbones.outputs import Outputs
from acclimate.engine.average import Average
from acclimate.objectives import (
    Anchor,
    Associative,
    Consistency,
    Coral,
    Dann,
    During,
    Entropy,
    InfoMax,
    Rman,
    SelfEnsembling,
    Supervised,
    Vat,
)

LN2 = math.log(2)


distort = GLYPHS.distort


def test_cross_entropy():
    a = branch([[0.5, 0.5], [0.75, 0.25]], labels=[0, 1])
    assert losses(Supervised("a"), a=a) == pytest.approx({"cross-entropy": 1.5 * LN2})
    smoothed = (LN2 - 0.1 * math.log(0.75) - 0.9 * math.log(0.25)) / 2
    assert losses(Supervised("a", smoothing=0.2), a=a) == pytest.approx({"cross-entropy": smoothed})


def test_entropy_and_infomax():
    # H(0.9, 0.1) = 0.325083, and the mean prediction is uniform.
    a = branch([[0.9, 0.1], [0.1, 0.9]])
    assert losses(InfoMax("a"), a=a) == pytest.approx({"entropy": 0.325083, "diversity": -LN2}, abs=1e-6)
    assert losses(Entropy("a", weight=2), a=a) == pytest.approx({"entropy": 0.650166}, abs=1e-6)


def test_consistency_holds_the_mix_that_it_is_given():
    a = branch([[0.8, 0.2], [0.8, 0.2]])
    objective = Consistency("a", mix=torch.tensor([0.4, 0.6]), augment=lambda images: images)
    divergence = 0.8 * math.log(2) - 0.2 * math.log(3)
    assert losses(objective, a=a) == pytest.approx({"consistency": -math.log(0.8), "diversity": divergence})


def test_dann_with_unequal_batches_and_opposite_detaches():
    dann = Dann("a")
    dann.discriminator = nn.Linear(1, 1, bias=False)
    nn.init.ones_(dann.discriminator.weight)
    # The discriminator says 3/4 for the source's image, and 1/2 for both of the target's.
    z = torch.tensor([[math.log(3)]], requires_grad=True)
    found = run(dann, step=1, source=branch(features=z), a=branch(features=[[0.0], [0.0]]))
    assert found["discriminator"].item() == pytest.approx((math.log(4 / 3) + LN2) / 2)
    assert found["confusion"].item() == pytest.approx(math.tanh(0.5) * (math.log(4) + LN2) / 2)
    both = [z, dann.discriminator.weight]
    assert torch.autograd.grad(found["discriminator"], both, allow_unused=True)[0] is None
    assert torch.autograd.grad(found["confusion"], both, allow_unused=True)[1] is None


def test_dann_on_logits_ignores_the_features():
    dann, logits = Dann("a", logits=True), torch.randn(4, 2)
    dann.build(features=3, classes=2)
    assert dann.discriminator(dann.represent(Outputs(logits, torch.full((4, 3), torch.nan)))).isfinite().all()


def test_rman_fusion_keeps_the_product_of_inner_products():
    rman = Rman("a", width=50_000, raw=True)
    rman.build(features=3, classes=2)
    f = rman.represent(Outputs(torch.tensor([[1.0, 2.0], [2.0, 0.5]]), torch.tensor([[1.0, 0, 1], [1.0, 1, 1]])))
    assert (f[0] @ f[1]).item() == pytest.approx(3 * 2, rel=0.05)


def test_rman_by_default_ignores_scale_and_reaches_the_predictions():
    rman, logits, z = Rman("a"), torch.randn(4, 2, requires_grad=True), torch.randn(4, 3)
    rman.build(features=3, classes=2)
    fused = rman.represent(Outputs(logits, z))
    torch.testing.assert_close(rman.represent(Outputs(logits, 100 * z)), fused)
    assert torch.autograd.grad(fused.square().sum(), logits)[0].any()


def test_coral():
    # The covariances are [[2, 0], [0, 0]] and [[1, 1], [1, 1]].
    domains = {"source": branch(features=[[1.0, 0], [-1, 0]]), "a": branch(features=[[1.0, 1], [0, 0], [-1, -1]])}
    assert losses(Coral("a"), **domains) == pytest.approx({"coral": 4 / 16})
    assert losses(Coral("a", relative=True), **domains) == pytest.approx({"coral": 4 / 4})


def test_relative_coral_gains_nothing_by_shrinking_the_features():
    scale = torch.ones((), requires_grad=True)
    domains = {name: branch(features=scale * torch.randn(6, 3)) for name in ("source", "a")}
    run(Coral("a", relative=True), **domains)["coral"].backward()
    assert scale.grad.item() == pytest.approx(0, abs=1e-4)


def test_associative():
    # Each step keeps its index with probability 3/4, so a round trip does with 10/16. Visits are even.
    source = branch(features=math.log(3) * torch.eye(2), labels=[0, 1])
    found = losses(Associative("a"), source=source, a=branch(features=torch.eye(2)))
    assert found == pytest.approx({"walker": -math.log(10 / 16), "visit": 0.2 * LN2})
    # Cosines ignore the features' lengths, and this temperature gives the same steps.
    cosine = Associative("a", temperature=1 / math.log(3))
    assert losses(cosine, source=source, a=branch(features=7 * torch.eye(2))) == pytest.approx(found)


def test_self_ensembling_counts_confident_images_only():
    objective = SelfEnsembling("a", weight=1, balance=1, augment=lambda images: images)
    student = [[0.78, 0.22], [0.22, 0.78]]
    found = losses(objective, a=branch(student, teacher=[[0.98, 0.02], [0.9, 0.1]]))
    assert found == pytest.approx({"consistency": 0.2**2 / 2, "balance": 2 * LN2 / 2}, abs=1e-5)
    assert losses(objective, a=branch(student, teacher=student)) == {"consistency": 0, "balance": 0}


def test_self_ensembling_against_a_sharpened_teacher():
    # At a temperature of ½, the teacher's (¾, ¼) becomes (0.9, 0.1).
    objective = SelfEnsembling("a", weight=1, threshold=0, temperature=0.5, augment=lambda images: images)
    found = losses(objective, a=branch([[0.5, 0.25, 0.25]], teacher=[[0.75, 0.25, 0]]))
    assert found["consistency"] == pytest.approx(0.9 * LN2 + 0.1 * 2 * LN2)


def test_distort_keeps_pixel_values_unless_asked_for_noise():
    images = (torch.rand(8, 1, 16, 16) < 0.3).float()
    warped = distort(images, warp=2)
    assert set(warped.unique().tolist()) == {0, 1}
    assert not torch.equal(warped, images)
    assert len(distort(images, noise=1).unique()) > 1000


def test_vat_finds_the_worst_direction_for_each_image():
    # Only the first of four values matters, so r = ±(1, 0, 0, 0), and KL((½, ½) ‖ σ(±1)) = ln cosh ½.
    def net(images, frozen=False):
        return Outputs(torch.stack([images[:, 0], torch.zeros(len(images))], dim=1), None)

    images = torch.zeros(3, 4)
    a = SimpleNamespace(images=images, outputs=lambda: net(images), rerun=net)
    assert losses(Vat("a", radius=0.5), a=a) == pytest.approx({"vat": math.log(math.cosh(0.5))}, abs=1e-6)


def test_anchor_within_its_stage():
    staged, a = During(Anchor("a"), start=0.5), branch([[0.25, 0.75]], teacher=[[0.5, 0.5]])
    assert losses(staged, step=4, a=a) == {}
    assert losses(staged, step=5, a=a) == pytest.approx({"anchor": 0.5 * math.log(4 / 3)})


def test_the_average_and_a_teacher_that_waits():
    weight = nn.Parameter(torch.zeros(1))
    average = Average([weight], decay=0.5, teacher_every=2)
    teacher = average.teacher({"w": weight, "untrained": torch.zeros(1)})
    assert list(teacher) == ["w"]
    nn.init.ones_(weight)
    average.update(100)
    assert teacher["w"].item() == 0
    average.update(101)
    average.adopt()
    assert teacher["w"].item() == weight.item() == 0.75

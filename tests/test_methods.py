"""Each method makes a trained network better on real handwriting."""

import pytest
import torch
from helpers import identical, state, toy_data

import acclimate
from acclimate import InputError


@pytest.mark.parametrize(
    ("method", "steps", "batch", "gain"),
    [
        ("supervised", 100, 32, 0.2),
        ("infomax", 150, 64, 0.1),
        ("tent", 100, 32, 0),
        ("shot", 100, 32, 0.1),
        ("consistency", 100, 32, 0.1),
    ],
)
def test_adapting_helps(model, handwriting, method, steps, batch, gain):
    result = acclimate.adapt(model, handwriting.train, "pen", method=method, steps=steps, batch_size=batch)
    before, after = (acclimate.evaluate(model, handwriting.test, domain).accuracy for domain in ("source", "pen"))
    assert after > before + gain
    assert (result.after.accuracy is not None) == result.held_out == (method == "supervised")


def test_new_statistics_help_under_noise(model, handwriting):
    train, test = (acclimate.Data(part, noise="gaussian:0.4") for part in (handwriting.train, handwriting.test))
    acclimate.adapt(model, train, "noisy", method="adabn")
    assert acclimate.evaluate(model, test, "noisy").accuracy > acclimate.evaluate(model, test).accuracy + 0.03


def test_joint_training_fits_source_and_target_at_once(printed, handwriting):
    model = acclimate.train(printed, "digit-8", targets={"pen": handwriting.train}, steps=200, batch_size=32)
    unadapted, adapted = (acclimate.evaluate(model, handwriting.test, d).accuracy for d in ("source", "pen"))
    assert adapted > unadapted + 0.1


def test_head_only_changes_just_the_head_of_a_copy(model, handwriting):
    before = state(model.net)
    tuned = acclimate.train(handwriting.train, model, head_only=True, steps=100)
    changed = {name for name, tensor in state(tuned.net).items() if not torch.equal(tensor, before[name])}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert identical(state(model.net), before)
    assert acclimate.evaluate(tuned, handwriting.test).accuracy > acclimate.evaluate(model, handwriting.test).accuracy


def test_batch_size_and_order_change_no_prediction(model, handwriting):
    acclimate.adapt(model, handwriting.train, "pen", method="infomax", steps=20)
    x, y = (part[:100] for part in handwriting.test)
    usual = acclimate.predict(model, x, "pen", precision="fp32")
    order = y.argsort()
    single = acclimate.predict(model, x[order], "pen", batch_size=1, precision="fp32")
    assert single.labels == [usual.labels[i] for i in order]
    assert single.confidences == pytest.approx([usual.confidences[i] for i in order], abs=1e-4)


def test_batch_statistics_follow_the_data_even_sorted_and_change_nothing(model, handwriting):
    x, y = handwriting.test
    before, order = state(model.net), y.argsort()
    data = acclimate.Data((x[order], y[order]), noise="gaussian:0.4")
    stored, batch = (acclimate.evaluate(model, data, statistics=kind).accuracy for kind in ("stored", "batch"))
    assert batch > stored + 0.03
    assert identical(state(model.net), before)


def test_from_svhn_to_mnist_and_usps(real_data):
    model = acclimate.train(acclimate.Data("svhn:test", limit=6000), "digit-16", steps=300, batch_size=32)
    for name in ("mnist", "usps"):
        site = acclimate.Data(f"{name}:train", limit=2000)
        acclimate.adapt(model, site, name, method="supervised", steps=150, batch_size=32, calibration=512)
        test = acclimate.Data(f"{name}:test", limit=1000)
        assert acclimate.evaluate(model, test, name).accuracy > max(0.9, acclimate.evaluate(model, test).accuracy)


def test_a_domain_is_replaced_on_request_and_only_by_a_run_that_succeeds(two_sites):
    model, x = two_sites
    data = toy_data(seed=1)
    old = model.predict(x, "a")
    with pytest.raises(InputError, match=r"model.remove\('a'\).*replace=True"):
        acclimate.adapt(model, data, "a", steps=2)
    with pytest.raises(InputError, match="reserved"):
        acclimate.adapt(model, data, "source", steps=2, replace=True)
    with pytest.raises(ZeroDivisionError):
        acclimate.adapt(model, data, "a", method="supervised", steps=2, replace=True, monitor=lambda step: 1 / 0)
    assert torch.equal(model.predict(x, "a"), old)

    acclimate.adapt(model, data, "a", steps=2, replace=True)
    acclimate.adapt(model, data, "new", steps=2, replace=True)
    assert model.domains == ("source", "a", "b", "new")
    assert torch.equal(model.predict(x, "a"), model.predict(x, "new"))
    assert not torch.equal(model.predict(x, "a"), old)
    assert set(acclimate.adapt(model, x, "a", method="infer", replace=True).weights) <= {"source", "b", "new"}

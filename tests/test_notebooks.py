"""Results at a prompt and in a notebook, and watching a run."""

import pytest
from helpers import small_model, toy_data

import acclimate


def test_results_show_as_a_few_lines_and_as_a_table_whose_text_stays_text():
    model, (images, labels) = small_model(classes=["<b>", "two", "three"]), toy_data(64)
    results = [
        acclimate.adapt(model, images + 0.2, "site", method="adabn"),
        acclimate.compare(model, acclimate.Data((images, labels), check=False)),
        acclimate.evaluate(model, acclimate.Data((images, labels), check=False)),
        acclimate.check(model, images),
        acclimate.drift(model, images, "site"),
        acclimate.Predictions(["a", "b", "c"], ["site"] * 3, ["<b>", "two", "<b>"]),
    ]
    for result in results:
        name, *rows = repr(result).splitlines()
        assert name == type(result).__name__
        assert 2 <= len(rows) == result._repr_html_().count("<tr>") <= 7
    assert f"Accuracy: {100 * results[2].accuracy:.1f} %" in repr(results[2])
    assert "&lt;b&gt; (2), two (1)" in results[-1]._repr_html_()


@pytest.mark.parametrize("effort", ["quick", "full"])
def test_a_monitor_follows_auto_with_a_rising_step_and_ends_on_the_chosen_adapter(effort):
    model, data = small_model(), acclimate.Data(toy_data(48), check=False)
    logged = []

    def monitor(step):
        logged.append((step, model.predict(toy_data(4, seed=1)[0], "site")))
        return {"calls": len(logged)}

    result = acclimate.adapt(model, data, "site", effort=effort, steps=20, monitor=monitor)
    steps = [step for step, _ in logged]
    assert steps == sorted(set(steps))
    assert (len(steps) > 2) == (effort == "full")
    assert logged[-1][1].equal(model.predict(toy_data(4, seed=1)[0], "site"))
    assert result.history[-1]["calls"] == len(logged)

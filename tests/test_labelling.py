"""The labelling page, in a browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from test_compare import good_and_bad, site  # noqa: F401

import acclimate
from acclimate import Data


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium).new_page()


def saved_from(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return Data("site.npz", labels=path)


def test_the_page_in_a_browser(cli, site, model, browser):  # noqa: F811
    cli("label base site.npz --adapter good --count 4 --out page.html")
    browser.goto(Path("page.html").resolve().as_uri())
    for key in ("7", "3", "ArrowLeft", "ArrowRight", "0"):
        browser.keyboard.press(key)
    browser.reload()
    assert browser.inner_text("#count") == "2 of 4 labelled"
    browser.click("#classes button:nth-child(6)")
    assert browser.is_visible("#done")
    result = acclimate.compare(model, saved_from(browser, "labels.csv"), "good")
    assert (result.sample, result.adapters[0].warnings) == ("disagreements", [])
    assert list(result.adapters[0].per_class) == ["0", "5", "7"]


def test_the_page_searches_many_classes_and_keeps_their_names_as_text(cli, browser):
    names = ["</script><b>", '=SUM(1,"2")', *(f"class {number}" for number in range(20))]
    model = acclimate.Adaptable(
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 22)), example=torch.zeros(1, 1, 8, 8), classes=names
    )
    np.savez("site.npz", images=np.random.default_rng(0).random((9, 8, 8)))
    acclimate.label(model, "site.npz", "page.html", count=3)
    browser.goto(Path("page.html").resolve().as_uri())
    for query in ("script", "sum", "class 1"):
        browser.keyboard.type(query)
        browser.keyboard.press("Enter")
    assert list(acclimate.evaluate(model, saved_from(browser, "labels.csv")).per_class) == [*names[:2], "class 1"]

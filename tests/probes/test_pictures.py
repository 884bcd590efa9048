"""The papers' pictures, the explorer, and the model that ships."""

import base64
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import capsbench
from capsbench import UserError
from capsbench.probes import pictures
from capsbench.probes.results import UNIFORM_LEVEL
from capsbench.records.folders import PUBLISHED_DIR, RunFolder

from helpers import ROOT, RUNS, browser_page, load, train

SEVEN = ROOT / "examples/seven.png"


@pytest.fixture(scope="module")
def model():
    return capsbench.load("example")


@pytest.fixture
def drawn(monkeypatch):
    """The figures that `inspect` would save, in order."""
    figures = []
    monkeypatch.setattr("capsbench.api.pictures.saved", lambda figure: figures.append(figure) or {})
    return figures


def labels_of(figure, axis):
    return [label.get_text() for label in getattr(figure.axes[0], f"get_{axis}ticklabels")()]


def test_the_example_is_small_and_works_with_no_data_and_no_runs(cli):
    assert sum(file.stat().st_size for file in PUBLISHED_DIR.glob("example/*/*")) < 3e6
    assert json.loads(cli("predict", "example", SEVEN, "--json").out)[0]["labels"] == ["7"]
    files = [Path(line) for line in cli("inspect", "example", "--image", SEVEN).out.split()]
    assert len(files) == 3 and all(file.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for file in files)
    assert "capsbench explore example" in cli("explore", code=1).err
    cli("explore", "example", "--out", "."), cli("explore", "example", "--image", SEVEN, "--out", "own.html")
    assert Path("own.html").stat().st_size < Path("explorer.html").stat().st_size < 100_000


def test_the_example_scores_in_half_precision_what_its_record_says(model, real_data):
    test = load("mnist", real_data).test
    with torch.no_grad():
        guesses = torch.cat([model(batch.movedim(3, 1) / 255).presence.argmax(1) for batch in test.images.split(500)])
    assert (guesses == test.labels).float().mean().item() == pytest.approx(model.record.metrics.test_accuracy, abs=3e-4)


def test_dimensions_are_ranked_by_their_effect(cli, drawn, model):
    cli("inspect", "example", "--image", SEVEN)
    ranked = [int(label.split()[-1]) for label in labels_of(drawn[1], "y")]
    pose, nudge = model(model.preprocess(SEVEN)).pose.detach().repeat(16, 1, 1), torch.zeros(16, 10, 16)
    nudge[:, 7] = 0.25 * torch.eye(16)
    low, high = (model.network.decoder(pose + sign * nudge, torch.full((16, 1), 7)) for sign in (-1, 1))
    assert ranked == (high - low).abs().flatten(1).sum(1).topk(6).indices.tolist()


def test_the_user_chooses_images_classes_dimensions_and_mistakes(cli, drawn):
    run = train(test_limit=100).run_id
    cli("inspect", run, "--class", "3,5", "--mistakes", "--dimension", "2")
    _, reconstructions, sweep, _ = drawn
    pairs = [label.split() for label in labels_of(reconstructions, "x")]
    assert pairs and all(true in "35" and true != guess for true, guess in pairs)
    assert {label.split()[-1] for label in labels_of(sweep, "y")} == {"2"}
    cli("inspect", run, "--image", "0,99")
    assert len(labels_of(drawn[5], "x")) == 2
    refused = {"no test image 100": ["--image", 100], "no dimension 16": ["--dimension", 16], "cat": ["--class", "cat"]}
    refused |= {"no --class": ["--image", 1, "--mistakes"], "valid integer": ["--dimension", "x"]}
    assert all(cause in cli("inspect", run, *flags, code=1).err for cause, flags in refused.items())


def test_overlapping_digits_get_a_colour_each(model):
    layers = torch.stack([seven := model.preprocess(SEVEN), seven.transpose(2, 3)], dim=1)
    figure = pictures.draw(model.network, pictures.Shown(layers, torch.tensor([[7, 4]])), 2, model.classes, [])
    first, second = np.array_split(figure["reconstructions"].axes[0].images[0].get_array(), 4)[2:]
    assert first[1:-1, 1:-1, 2].max() == second[1:-1, 1:-1, 0].max() == 0 < first[1:-1, 1:-1, 0].max()
    guesses, labels = torch.tensor([[5, 1, 9], [4, 5, 6]]), torch.tensor([[1, 2, 5], [1, 2, 3]])
    assert pictures._paired(guesses, labels).tolist() == [[1, 9, 5], [4, 5, 6]]


def test_couplings_and_reconstructions_of_any_batch(model):
    images = model.preprocess([SEVEN] * 4)
    couplings, drawn = model.couplings(images), model.reconstruct(images)
    assert couplings.shape == (3, 4, model.network.router.shape.children, 10) and drawn.shape == images.shape
    assert couplings[0].unique().tolist() == pytest.approx([0.1]) and couplings[2].sum((0, 1)).argmax() == 7
    assert (drawn - images).square().mean() < (model.reconstruct(images, [0] * 4) - images).square().mean()
    with pytest.raises(UserError, match="from 0 to 9 for each of 4"):
        model.reconstruct(images, [10] * 4)


@pytest.mark.slow
def test_an_exported_model_loads_without_capsbench(model):
    images = model.preprocess([SEVEN] * 2)
    torch.export.save(exported := torch.export.export(model, (images,)), "model.pt2")
    torch.testing.assert_close(exported.module()(images).presence, model(images).presence)
    torch.save(images, "images.pt")
    code = "import sys, torch; sys.modules['capsbench'] = None\n"
    code += "print(torch.export.load('model.pt2').module()(torch.load('images.pt'))[1].argmax(1).tolist())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[7, 7]\n"


def test_images_come_in_any_form_and_wrong_ones_are_named(model):
    image, expected = Image.open(SEVEN).convert("L"), model.preprocess([SEVEN])
    array = np.array(image)
    tensor = torch.from_numpy(array)[None] / 255
    for given in (image, array, array / 255, tensor, array[..., None].repeat(3, 2)):
        assert torch.equal(model.preprocess([given]), expected) and torch.equal(model.preprocess(given), expected)
    assert torch.equal(model.preprocess([tensor.expand(3, -1, -1)]), expected)
    assert [found.labels for found in model.predict(expected.repeat(3, 1, 1, 1))] == [["7"]] * 3
    with pytest.raises(UserError, match=r"takes \[batch, 1, 28, 28\], not \[2, 1, 32, 32\]"):
        model(torch.rand(2, 1, 32, 32))
    for call in (model, model.predict):
        with pytest.warns(UserWarning, match=r"in \[0, 1\]"):
            call((expected - 0.13) / 0.31)
    with warnings.catch_warnings(action="error"):
        model(expected + 0.3)


def test_stored_couplings_are_uniform_without_routing_and_return_if_they_are_lost(cli):
    record = train(router="none")
    folder = RunFolder(RUNS / record.run_id)
    stored = folder.read_couplings(record)
    assert {level for example in stored.examples for level in base64.b64decode(example.levels)} == {UNIFORM_LEVEL}
    folder.couplings.write_text("{")
    assert "shows no couplings" in cli("explore", record.run_id, train(model="cnn").run_id).err
    assert folder.read_couplings(record) == stored


@pytest.mark.slow
def test_the_explorer_shows_routers_side_by_side_pass_by_pass_on_one_scale(cli):
    for router in ("none", "em"):
        train(router=router, max_steps=30)
        capsbench.train(router=router, dataset="parts", max_steps=30, test_limit=50, device="cpu", mlflow=False)
    cli("explore")
    pixels = "new Uint32Array(c.getContext('2d').getImageData(0, 0, c.width, c.height).data.buffer)"
    colours = f"all => all.map(c => new Set({pixels}).size)"
    with browser_page() as page:
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        page.goto(Path("explorer.html").resolve().as_uri())
        maps = page.locator("#panels canvas")
        assert maps.evaluate_all(colours)[:10] == [1] * 10 and max(maps.evaluate_all(colours)[10:]) > 1
        page.locator("#pass").fill("1")
        assert maps.evaluate_all(colours) == [1] * 20
        page.get_by_role("checkbox", name="none").uncheck()
        assert maps.count() == 10
        link = page.url
        page.locator("#set").select_option(label="parts, standard")
        page.get_by_text("The truth").wait_for()
        page.go_back()
        page.get_by_text("The truth").wait_for(state="hidden")
        assert page.url == link and page.input_value("#set") == "digits, quick" and page.input_value("#pass") == "1"
        page.reload()
        assert maps.evaluate_all(colours) == [1] * 10
        page.go_forward()
        page.get_by_text("The truth").wait_for()
        before = page.inner_text("#panels")
        page.get_by_role("button", name="Example 3").click()
        assert maps.count() == 3 and "The truth" in before != page.inner_text("#panels")
        page.set_viewport_size({"width": 375, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.evaluate("scrollTo(0, 10000)")
        assert page.evaluate("scrollY") > 300 and page.locator("#pass").bounding_box()["y"] >= 0

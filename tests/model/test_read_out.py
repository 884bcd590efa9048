"""The learned read-out, which leaves a router nothing to gain by rescaling its output."""

import base64
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from capsbench.model.losses import softmax_loss
from capsbench.model.networks import Task, build_network
from capsbench.model.read_out import ReadOut
from capsbench.runs.resolve import resolve

from helpers import RUNS, train, trained

RESCALED = """from capsbench import Capsules, Router, squash

class Rescaled(Router):
    def route(self, votes):
        s = votes.uniform()
        odds = ({scale} * s.norm(dim=2)) ** (2 * {steepness})
        return Capsules(squash(s), odds / (1 + odds))
"""


def losses(scale, steepness, read_out):
    Path("rescaled.py").write_text(RESCALED.format(scale=scale, steepness=steepness))
    run = trained(router="rescaled.py", read_out=read_out, max_steps=20)
    return [loss for _, loss in run.progress.loss_curve]


@pytest.mark.parametrize(("scale", "steepness"), [(10, 1), (0.1, 1), (1, 3), (3, 0.5)])
def test_neither_the_scale_nor_the_steepness_of_an_output_changes_training(scale, steepness):
    assert losses(scale, steepness, "learned") == pytest.approx(losses(1, 1, "learned"), rel=0.01)
    assert losses(scale, steepness, "fixed") != pytest.approx(losses(1, 1, "fixed"), rel=0.01)


def test_it_is_the_default_but_for_the_papers_presets():
    found = {
        preset: resolve({"preset": preset}).read_out for preset in ("quick", "small", "standard", "paper", "matrix")
    }
    assert [preset for preset, read_out in found.items() if read_out == "fixed"] == ["paper", "matrix"]
    assert resolve({"dataset": "parts"}).read_out == "learned"


@pytest.mark.parametrize("choices", [{"router": "em"}, {"model": "cnn"}, {"dataset": "parts", "model": "mlp-wide"}])
def test_every_network_gains_two_numbers(choices):
    def sizes(read_out):
        settings = resolve(choices | {"preset": "quick", "read_out": read_out})
        task = Task((1, 24, 4) if "dataset" in choices else (1, 28, 28), 10)
        return sum(parameter.numel() for parameter in build_network(settings, task).parameters())

    assert sizes("learned") == sizes("fixed") + 2


def test_it_changes_no_prediction_and_an_image_depends_on_no_other_once_trained():
    run = trained(max_steps=30)
    network, images = run.network.eval(), torch.rand(16, 1, 24, 24)
    presence = network(images).presence
    assert network.learned_read_out.steepness != 0
    assert torch.equal(presence.argsort(1), network.router(*network.class_children(images)).presence.argsort(1))
    torch.testing.assert_close(network(images[:1]).presence, presence[:1])


@pytest.mark.parametrize("value", [0.0, 1e-12, 0.5, 1.0])
def test_one_presence_for_all_gives_finite_gradients(value):
    presence = torch.full((4, 3), value, requires_grad=True)
    softmax_loss(ReadOut(3)(presence), torch.tensor([0, 1, 2, 0])).backward()
    assert presence.grad.isfinite().all() and presence.grad.any()


def test_the_softmax_loss_leaves_presence_short_of_saturation():
    run = trained(loss="softmax", lr=0.03, max_steps=300)
    top = run.evaluator.score(run.splits.test).presence.amax(1)
    assert 0.1 < top.median() < 0.9


def test_capsules_that_are_short_before_it_are_not_called_dead():
    runs = (train(router="none", max_steps=60, lr=1e-6, read_out=read_out) for read_out in ("fixed", "learned"))
    assert [run.evidence.layers[0].dead for run in runs] == [1, 0]


def test_a_record_keeps_which_test_images_were_right():
    record = train(max_steps=30, test_limit=21)
    bits = np.unpackbits(np.frombuffer(base64.b64decode(record.right), np.uint8), count=record.data.test_images)
    stored = load_file(RUNS / record.run_id / "predictions.safetensors")
    assert bits.tolist() == (stored["label"] == stored["prediction"]).flatten().tolist() and 0 < bits.sum() < 21

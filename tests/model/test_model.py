import pytest
import torch

import capsbench
from capsbench.errors import UserError
from capsbench.model.flops import count_flops
from capsbench.model.layers import PrimaryCapsules
from capsbench.model.losses import reconstruction_loss
from capsbench.model.networks import Task, build_network, count_parameters
from capsbench.runs.resolve import resolve

from helpers import ROUTERS

MNIST = Task((1, 28, 28), 10)


def network(task=MNIST, **choices):
    return build_network(resolve(choices), task)


def test_the_standard_network_has_the_papers_size():
    assert count_parameters(network(recon_weight=0, read_out="fixed")) == 6_804_224
    assert count_parameters(network(read_out="fixed")) == 8_215_568
    assert 128 * count_flops(resolve({}), MNIST).step == pytest.approx(155e9, rel=0.02)


@pytest.mark.parametrize("task", [MNIST, Task((3, 32, 32), 10), Task((1, 40, 40), 10)])
@pytest.mark.parametrize("preset", ["quick", "standard"])
@pytest.mark.parametrize("control", ["cnn", "cnn-matched"])
def test_each_cnn_has_about_the_capsnets_parameters(task, preset, control):
    with torch.device("meta"):
        capsnet = count_parameters(network(task, preset=preset, recon_weight=0))
        assert count_parameters(network(task, preset=preset, model=control)) == pytest.approx(capsnet, rel=0.01)


def test_the_matched_cnn_starts_from_the_capsnets_own_convolutions():
    capsnet, control = (network(preset="quick", model=model).state_dict() for model in ("capsnet", "cnn-matched"))
    shared = [name for name in control if name.startswith(("stem", "primary"))]
    assert len(shared) == 4 and all(torch.equal(capsnet[name], control[name]) for name in shared)


@pytest.mark.parametrize("tuned", [False, True])
def test_fault_5_a_primary_capsule_is_eight_channels_of_one_position(tuned):
    layer = PrimaryCapsules(1, 3, 9, 0, 1.0, tuned).double()
    layer.weight.data.zero_()[:, 0, 0, 0] = 1  # every channel copies the corner of its window
    layer.bias.data.zero_()
    ids = torch.zeros(1, 1, 13, 13).double()
    ids[0, 0, 0:6:2, 0:6:2] = torch.arange(1.0, 10).view(3, 3)
    expected = torch.arange(1.0, 10).double().repeat_interleave(3)[None, :, None].expand(-1, -1, 8)
    torch.testing.assert_close(layer(ids), capsbench.squash(expected))


@pytest.mark.parametrize("choices", [*({"router": name} for name in ROUTERS), {"model": "cnn"}, {"backbone": "resnet"}])
def test_fault_6_a_batch_of_one(choices):
    model = network(preset="quick", **choices)
    presence = model(torch.rand(1, 1, 28, 28)).presence
    capsbench.margin_loss(presence, torch.tensor([3])).backward()
    assert presence.shape == (1, 10) and next(model.parameters()).grad.isfinite().all()


@pytest.mark.parametrize(
    ("height", "width", "capsules"), [(28, 28, 1152), (32, 32, 2048), (40, 40, 4608), (28, 40, 2304), (17, 17, 32)]
)
def test_fault_8_any_image_size(height, width, capsules):
    model, images = network(Task((3, height, width), 4), channels=4), torch.rand(2, 3, height, width)
    assert model.class_children(images)[0].shape == (2, capsules, 8)
    assert model.decoder(model(images).pose, torch.tensor([[0], [3]])).shape == (2, 1, 3, height, width)


def test_fault_8_too_small_an_image_is_told_the_least_size():
    with pytest.raises(UserError, match="least size is 17"):
        network(Task((1, 16, 16), 10))


@pytest.mark.parametrize("choices", [{"padding": "same"}, {"backbone": "resnet"}, {"model": "cnn"}])
def test_other_backbones_take_odd_sizes(choices):
    assert network(Task((3, 21, 35), 4), preset="quick", **choices)(torch.rand(2, 3, 21, 35)).presence.shape == (2, 4)


def test_fault_13_losses_are_on_the_papers_scale():
    labels = torch.tensor([1, 7])
    assert capsbench.margin_loss(torch.zeros(2, 10), labels).item() == pytest.approx(0.81)
    assert capsbench.margin_loss(torch.full((2, 10), 0.5), labels).item() == pytest.approx(0.88)
    error = reconstruction_loss(torch.full((2, 1, 28, 28), 0.5), torch.zeros(2, 1, 28, 28))
    assert resolve({}).recon_weight * error.item() == pytest.approx(0.098)


def test_fault_14_spread_loss():
    presence, labels = torch.full((2, 10), 0.3), torch.tensor([1, 7])
    assert [capsbench.spread_loss(presence, labels, m).item() for m in (0.2, 0.9)] == pytest.approx([0.36, 7.29])


def test_at_one_seed_all_routers_start_from_the_same_convolutions_and_decoder():
    states = [network(preset="quick", router=name, seed=3).state_dict() for name in ROUTERS]
    shared = [name for name in states[0] if not name.startswith("router")]
    assert all(torch.equal(state[name], states[0][name]) for state in states for name in shared)
    assert not torch.equal(network(preset="quick", seed=4).primary.weight, states[0]["primary.weight"])


def test_the_paper_preset_starts_as_the_released_code_does():
    model = network(preset="paper")
    for weight, std in ((model.stem[0].weight, 0.05), (model.primary.weight, 0.1), (model.router.weight, 0.1)):
        assert weight.abs().max() <= 2 * std and weight.std().item() == pytest.approx(0.88 * std, rel=0.03)
    for bias in (model.primary.bias, model.router.bias, model.decoder.layers[0].bias):
        assert (bias == 0.1).all()
    features = torch.rand(1, 256, 9, 9)
    conv = torch.nn.functional.conv2d(features, model.primary.weight).view(1, 32, 8)
    torch.testing.assert_close(model.primary(features), capsbench.squash(conv / 32 + 0.1), atol=1e-4, rtol=1e-4)
    cifar = network(Task((3, 24, 24), 10), preset="paper", dataset="cifar10")
    assert cifar.router.shape.children == 12 * 12 * 64 and cifar.router.options.zero_logit and not cifar.decoder


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_fault_31_one_hot_labels_give_the_formulas_value(dtype):
    presence, labels = torch.rand(6, 10), torch.randint(10, (6,))
    one_hot = torch.nn.functional.one_hot(labels, 10)
    formula = (
        (one_hot * (0.9 - presence).relu() ** 2 + 0.5 * (1 - one_hot) * (presence - 0.1).relu() ** 2).sum(1).mean()
    )
    torch.testing.assert_close(capsbench.margin_loss(presence, one_hot.to(dtype)), formula)
    assert capsbench.spread_loss(presence, one_hot.to(dtype), 0.5) == capsbench.spread_loss(presence, labels, 0.5)

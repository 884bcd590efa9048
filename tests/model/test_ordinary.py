"""Every router, and the whole network, does what any other module does."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import capsbench
from capsbench.model.networks import Task, build_network
from capsbench.runs.resolve import resolve

from helpers import ROUTERS, SINKHORN, train

NETWORKS = {"capsnet": {}, "em": {"router": "em"}, "resnet": {"backbone": "resnet"}, "cnn": {"model": "cnn"}}
NETWORKS |= {"deep": {"capsule_layers": 3, "padding": "same"}, "matrix": {"preset": "matrix"}}
NETWORKS |= {"cnn-matched": {"model": "cnn-matched"}}
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def make(name):
    if name.startswith("network "):
        settings = resolve({"channels": 8, "types": 2} | NETWORKS[name.removeprefix("network ")])
        network, images = build_network(settings, Task((1, 20, 20), 3)).eval(), torch.rand(5, 1, 20, 20)
        if settings.capsule_layers > 1:
            capsbench.calibrate(network, images)
        return network, images
    return capsbench.make_router(name, 6, 3, weight_std=0.3).eval(), capsbench.squash(torch.randn(5, 6, 8))


@pytest.fixture(params=[*ROUTERS, SINKHORN, *(f"network {name}" for name in NETWORKS)], ids=lambda name: name[-15:])
def case(request):
    return make(request.param)


def assert_same(a, b):
    torch.testing.assert_close(tuple(a), tuple(b), rtol=1e-3, atol=1e-4)


def test_fault_29_copies_traces_and_other_types(case):
    module, x = case
    expected = module(x)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.jit.trace(module, x[:2])):
        assert_same(other(x), expected)
    with torch.inference_mode():
        assert_same(module(x), expected)
    assert module(x[:0]).presence.shape == (0, 3)
    assert_same((out.float() for out in module.double()(x.double())), expected)
    assert module.bfloat16()(x.bfloat16()).presence.isfinite().all()
    assert module.to("meta")(x.bfloat16().to("meta")).presence.shape == (5, 3)


def test_fault_29_hooks_see_each_layer_as_it_is(case):
    module, x = case
    expected, seen, gradients = module(x), [], []
    layers = [m for m in module.modules() if not list(m.children()) and not isinstance(m, nn.ModuleList)]
    for layer in layers:
        layer.register_forward_hook(lambda _, i, out: seen.append((out[0], out[0].clone())))
        layer.register_full_backward_hook(lambda *arguments: gradients.append(arguments))
    out = module(x.requires_grad_())
    loss = out.pose.sum() + out.presence.square().sum()
    if getattr(module, "decoder", None):
        loss = loss + module.decoder(out.pose, torch.zeros(5, 1)).sum()
    loss.backward()
    assert_same(out, expected)
    assert len(gradients) == len(seen) >= len(layers) and all(torch.equal(*pair) for pair in seen)


def test_fault_29_function_transforms_and_second_derivatives(case):
    module, x = case

    def loss(x):
        return module(x).presence.square().sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    assert_same(torch.func.vmap(torch.func.grad(lambda one: loss(one[None])))(x), gradient)
    penalty = torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())
    assert_same(torch.autograd.grad(gradient.square().sum(), x), [penalty(x)])
    assert_same(torch.func.jvp(loss, (x,), (gradient,))[1:], [gradient.square().sum()])


@pytest.mark.parametrize("name", ["dynamic", "em", "network capsnet"])
def test_fault_29_export_pruning_and_parametrizing(name):
    module, x = make(name)
    expected = module(x)
    assert_same(torch.export.export(module, (x,)).module()(x), expected)
    layers = [m for m in module.modules() if isinstance(m, nn.Conv2d | capsbench.Router)]
    parametrizations.weight_norm(layers[-1])
    assert_same(module(x), expected)
    module, x = make(name)
    first = next(m for m in module.modules() if isinstance(m, nn.Conv2d | capsbench.Router))
    prune.random_unstructured(first, "weight", 0.5)
    module(x).presence.square().sum().backward()
    assert first.weight_orig.grad.any() and not first.weight_orig.grad[first.weight_mask == 0].any()


@pytest.mark.slow
def test_fault_29_whole_models_load_in_a_new_process():
    cases = [make(name) for name in [*ROUTERS, SINKHORN, *(f"network {name}" for name in NETWORKS)]]
    cases.append((capsbench.load(train(router=SINKHORN).run_id), torch.rand(2, 1, 24, 24)))
    torch.save([(module, x, module(x).presence.detach()) for module, x in cases], "models.pt")
    torch.jit.trace(*cases[-1]).save("traced.pt")
    check = """
import torch
cases = torch.load("models.pt", weights_only=False)
for module, x, expected in [*cases, (torch.jit.load("traced.pt"), *cases[-1][1:])]:
    torch.testing.assert_close(module(x)[1], expected, rtol=1e-4, atol=1e-5)
"""
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

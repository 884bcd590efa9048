"""Sets and sequences: masks, any number of children, and each way of taking the sums."""

from pathlib import Path

import pytest
import torch
from torch import nn

import capsbench
from capsbench import Capsules, Router, UserError, make_router, squash
from capsbench.kernels.backends import cpu_backend
from capsbench.model.losses import cross_entropy, softmax_loss
from capsbench.routing import tuned
from capsbench.routing.votes import Votes

from helpers import ROUTERS, SINKHORN, train

LENGTHS = torch.tensor([12, 8, 2, 8])
MASK = torch.arange(12) < LENGTHS[:, None]


class Positional(Router):
    """A user's. It has numbers for each child, and takes a softmax and a mean over the children."""

    def __init__(self, shape, options):
        super().__init__(shape, options)
        self.bias = nn.Parameter(torch.randn(shape.parents, shape.children))
        self.scale = nn.Parameter(torch.rand(shape.parents, 1))

    def route(self, votes):
        c = (votes.dense().sum(3) + self.bias.T).softmax(1)
        return Capsules.from_pose(squash(self.scale * votes.weighted(c) + votes.total() / self.shape.children))


class Slots(Router):
    takes_mask = True

    def __init__(self, shape, options):
        super().__init__(shape, options)
        self.slots, self.norm = nn.Parameter(torch.randn(shape.parents, shape.out_dim)), nn.LayerNorm(shape.out_dim)

    def route(self, votes):
        total, mass = votes.agree_with_mass(self.norm(self.slots.expand(len(votes.u), -1, -1)))
        return Capsules.from_pose(squash(total / (mass[..., None] + 0.1)))


EVERY = pytest.mark.parametrize("name", [*ROUTERS, SINKHORN, Positional, Slots], ids=lambda name: str(name)[-12:])


def perturbed(name, children=12, parents=12, **options):
    router = make_router(name, children, parents, 6, 5, **{"types": 2, "shared_weights": True} | options)
    for parameter in router.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return router.double().eval()


def tokens(*sizes):
    return squash(torch.randn(*sizes, 6, dtype=torch.float64))


def with_gradients(router, u, *more, **keywords):
    out = router(u := u.clone().requires_grad_(), *more, **keywords)
    loss = out.pose.sin().sum() + out.presence.square().sum()
    return [*out, *torch.autograd.grad(loss, [u, *router.parameters()], materialize_grads=True)]


@EVERY
@pytest.mark.parametrize("shared_weights", [False, True])
def test_fault_42_a_masked_child_changes_nothing(name, shared_weights):
    router, u = perturbed(name, shared_weights=shared_weights), tokens(4, 12)
    expected = with_gradients(router, u, mask=MASK)
    spoilt = u.masked_fill(~MASK[..., None], torch.nan)
    torch.testing.assert_close(with_gradients(router, spoilt, mask=MASK), expected)
    torch.testing.assert_close(with_gradients(router, spoilt, MASK.long()), expected)
    torch.testing.assert_close(*(list(router(x, MASK.double())) for x in (u, spoilt)))
    assert not expected[2][~MASK].any()


@EVERY
@pytest.mark.parametrize("way", ["fused", "factored", "stored"])
@pytest.mark.parametrize("options", [{}, {"zero_logit": True, "grid": (2, 3)}], ids=["plain", "grid"])
def test_fault_43_a_set_gives_the_same_alone_as_padded_in_every_way(name, way, options, monkeypatch):
    monkeypatch.setattr(tuned, "ways", lambda u, shared: (way, way.replace("factored", "fused")))
    router, u = perturbed(name, **options), tokens(4, 12)
    padded = with_gradients(router, u, mask=MASK)
    router.votes_type = Votes
    torch.testing.assert_close(padded, with_gradients(router, u, mask=MASK))
    alone = [router(u[row, None, :length]) for row, length in enumerate(LENGTHS)]
    torch.testing.assert_close(padded[:2], [torch.cat(parts) for parts in zip(*alone, strict=True)])


@EVERY
def test_a_router_built_for_one_child_takes_any_number_with_holes_or_none_left(name):
    router, u = perturbed(name, children=1, parents=3, types=1), tokens(3, 40)
    mask = torch.rand(3, 40) < torch.tensor([[0.5], [1], [0]])
    out = with_gradients(router, u, mask=mask)
    torch.testing.assert_close(out[1][:1], router(u[:1, mask[0]]).presence)
    assert all(tensor.isfinite().all() for tensor in out) and router.shape.children == 1


def test_a_mask_may_take_part_of_a_position_from_a_users_router():
    class Unaware(type(make_router("dynamic", 1, 1))):
        def route(self, votes):
            assert votes.mask is None
            return super().route(votes)

    aware, unaware, u, mask = perturbed("dynamic"), perturbed(Unaware), tokens(4, 12), torch.rand(4, 12) < 0.6
    unaware.load_state_dict(aware.state_dict())
    torch.testing.assert_close(with_gradients(unaware, u, mask=mask), with_gradients(aware, u, mask=mask))


def test_a_routers_own_loss_is_the_mean_over_the_sets():
    router, u = perturbed(SINKHORN), tokens(4, 12)
    with capsbench.collecting_extras(router) as together:
        router(u, mask=MASK)
    with capsbench.collecting_extras(router) as apart:
        for row, length in enumerate(LENGTHS):
            router(u[row, None, :length])
    torch.testing.assert_close(sum(together.losses), sum(apart.losses) / 4)


@pytest.mark.parametrize(
    ("options", "u", "mask", "message"),
    [
        ({"shared_weights": False}, (4, 8), None, "With shared_weights=True"),
        ({}, (4, 7), None, "any number, in multiples of 2"),
        ({"grid": (2, 3)}, (4, 14), None, "up to 12"),
        ({}, (4, 12), MASK.T, r"mask must be \[batch, children\]"),
    ],
)
def test_children_or_a_mask_that_do_not_fit_are_named(options, u, mask, message):
    with pytest.raises(UserError, match=message):
        perturbed("dynamic", **options)(tokens(*u), mask=mask)


@pytest.mark.parametrize("earlier", [None, []], ids=["native", "torch"])
@pytest.mark.parametrize("name", [Slots, "dynamic", "em", "max-min"])
def test_the_kernels_take_any_dimensions_and_give_the_mass(name, earlier, fused):
    router, u = perturbed(name, shared_weights=False), tokens(70, 12)
    expected = with_gradients(router, u)
    with cpu_backend(earlier) as backend:
        found = with_gradients(router.float(), u.float())
    assert backend.used == {backend.name}
    torch.testing.assert_close([x.double() for x in found], expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "types", "expected"),
    [
        ((128, 1152, 8), 1152, ("fused", "fused")),
        ((128, 1152, 8), 32, ("factored", "fused")),
        ((32, 196, 384), 1, ("factored", "stored")),
        ((32, 196, 384), 196, ("stored", "stored")),
        ((1, 1152, 8), 1152, ("stored", "stored")),
    ],
)
def test_the_way_follows_the_shape(sizes, types, expected):
    assert tuned.ways(torch.empty(sizes), torch.empty(types, sizes[2], 10, 16)) == expected


@pytest.mark.parametrize(
    "loss", [capsbench.margin_loss, lambda *a: capsbench.spread_loss(*a, 0.5), cross_entropy, softmax_loss]
)
def test_fault_44_a_loss_takes_any_usual_labels_or_names_the_shapes(loss):
    presence, labels = torch.rand(2, 3, 4, 5), torch.randint(5, (2, 3, 4))
    expected, one_hot = loss(presence.flatten(0, 2), labels.flatten()), nn.functional.one_hot(labels, 5)
    for form in (labels, labels[..., None], labels.float(), one_hot, one_hot.float(), one_hot.bool()):
        torch.testing.assert_close(loss(presence, form), expected)
    rows, uneven = presence[0, 0, :2], torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 1]])
    each = loss(rows[:1], torch.tensor([[0, 1, 2]])), loss(rows[1:], torch.tensor([4]))
    torch.testing.assert_close(loss(rows, uneven), sum(each) / 2)
    for form in (one_hot[..., :4], one_hot[..., :4].float(), labels[0], labels.flatten()):
        with pytest.raises(UserError, match=r"presence of \[2, 3, 4, 5\]"):
            loss(presence, form)


def test_fault_50_nothing_that_is_only_measured_fails_a_run_or_a_benchmark(cli):
    assert train(router=Slots).metrics.flops
    Path("shy.py").write_text(
        "from capsbench import *\n\n\nclass Shy(Router):\n    def route(self, votes):\n"
        "        votes.way  # which only the tuned path has\n"
        "        return Capsules.from_pose(squash(votes.uniform()))\n"
    )
    record = train(router="shy.py")
    assert record.status == "done" and record.metrics.flops is record.evidence is None
    assert "could not measure its FLOPs" in " ".join(cli("check", "shy.py", code=1).out.split())
    result = cli(
        "bench", "--preset", "quick", "--router", "shy.py,none", "--batch-size", 2, "--rounds", 1, "--no-startup"
    )
    assert "is not timed" in result.err and "failed" in result.out and "1.00×" in result.out


def test_a_run_leaves_a_users_profiler_running():
    with torch.profiler.profile() as profile:
        train()
    assert any("Adam" in event.key for event in profile.key_averages())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dynamic", "attention", "em"])
def test_a_masked_layer_compiles_trains_under_ddp_and_exports_to_onnx(name):
    import onnxruntime

    router, u, mask = perturbed(name, children=1, parents=3, types=1).float(), tokens(4, 12).float(), MASK
    expected = with_gradients(router, u, mask=mask)
    compiled = torch.compile(router, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, u, mask=mask), expected, rtol=1e-3, atol=1e-4)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(router)
        for _ in range(2):  # the second step fails if a parameter had no gradient
            sum(part.sum() for part in parallel(u, mask=mask)).backward()
    finally:
        torch.distributed.destroy_process_group()

    sizes = {0: "batch", 1: "children"}
    torch.onnx.export(router, (u,), "layer.onnx", kwargs={"mask": mask}, dynamic_shapes={"u": sizes, "mask": sizes})
    longer, mask = tokens(3, 20).float(), torch.rand(3, 20) < 0.7
    found = onnxruntime.InferenceSession("layer.onnx").run(None, {"u": longer.numpy(), "mask": mask.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, found)), list(router(longer, mask=mask)), rtol=1e-3, atol=1e-4)

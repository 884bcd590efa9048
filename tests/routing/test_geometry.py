"""A router can learn where its children lie."""

from pathlib import Path

import pytest
import torch

import capsbench
from capsbench import Shape, UserError
from capsbench.model.networks import Task, build_network
from capsbench.routing.router import routers_in
from capsbench.runs.resolve import resolve

CENTRED = """
from capsbench import Capsules, Router, squash

class Centred(Router):
    needs_grid = True

    def __init__(self, shape, options):
        super().__init__(shape, options)
        rows, columns = shape.child_positions().T
        distance = (rows - shape.grid[0] // 2).abs() + (columns - shape.grid[1] // 2).abs()
        self.register_buffer("nearness", 1 / (1 + distance))

    def route(self, votes):
        return Capsules.from_pose(squash(votes.weighted(self.nearness[:, None].expand(-1, self.shape.parents))))
"""


def test_a_shape_names_each_childs_place_and_type():
    shape = Shape(12, 5, 8, 16, types=2, grid=(2, 3))
    assert shape.child_types().tolist() == [0, 1] * 6
    assert shape.child_positions()[::2].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    with pytest.raises(UserError, match="does not hold 12 children"):
        capsbench.make_router("none", 12, 5, grid=(2, 3))


@pytest.mark.parametrize(
    ("choices", "grids"),
    [
        ({}, [(6, 10)]),
        ({"capsule_layers": 3}, [(3, 3), (3, 3), (3, 5)]),
        ({"preset": "matrix-small"}, [(3, 3), (3, 3), (4, 6)]),
    ],
)
def test_every_layer_knows_its_grid(choices, grids):
    network = build_network(resolve({"preset": "quick"} | choices), Task((1, 28, 36), 10))
    assert [router.shape.grid for router in routers_in(network)] == grids


def test_the_positions_are_where_the_children_come_from():
    network = build_network(resolve({"preset": "quick", "path": "plain"}), Task((1, 21, 25), 10))
    images = torch.rand(1, 1, 21, 25, requires_grad=True)
    for child, (row, column) in list(enumerate(network.router.shape.child_positions().tolist()))[::13]:
        (seen,) = torch.autograd.grad(network.class_children(images)[0][0, child].sum(), images)
        assert seen[0, 0].nonzero().amin(0).tolist() == [2 * row, 2 * column]


def test_a_router_that_needs_a_grid_passes_check_and_is_refused_where_there_is_none(cli):
    Path("centred.py").write_text(CENTRED)
    assert "FAIL" not in cli("check", "centred.py").out
    with pytest.raises(UserError, match="needs children on a grid"):
        capsbench.train(router="centred.py", dataset="parts", mlflow=False)
    Path("centred.py").write_text(CENTRED.replace("True", "False"))
    assert "needs_grid = True" in " ".join(cli("check", "centred.py", code=1).out.split())

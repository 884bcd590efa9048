"""Scenes of overlapping objects, given as their parts. The whole of each part is known, so routing can be scored.

A pose is a similarity of the plane, held as two complex numbers: its turn with its scale, and its place. Child i is
the part of kind i. Its pose is its object's composed with a fixed relation, so the right vote is linear in it.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import RandomState

from capsbench import Dataset, DataSource, Split, Truth, Unfamiliar
from capsbench.data.dataset import Origin

KINDS, CLASSES, PARTS = 24, 12, 8  # each class owns 8 of the kinds, and each kind belongs to 4 classes
SCENES = {"training": 50_000, "validation": 5_000, "test": 10_000}
# How far an object lies from the centre, and a part from its object. Objects overlap, or nearness would part them.
OBJECT_REACH, PART_REACH = 0.7, 0.5
GRID = 1024  # numbers are rounded to this many steps a unit, so that every machine makes the same ones


class World(NamedTuple):
    owns: np.ndarray  # bool [classes, kinds]
    turn: np.ndarray  # complex [classes, kinds], as is the next: a part's relation to its whole
    offset: np.ndarray


class Scenes(NamedTuple):
    turn: np.ndarray  # complex [N, kinds], as is the next
    place: np.ndarray
    labels: np.ndarray  # [N, objects]
    wholes: np.ndarray  # [N, kinds]: a class, or -1 for clutter

    def as_split(self) -> Split:
        numbers = np.stack([self.turn.real, self.turn.imag, self.place.real, self.place.imag], axis=-1)
        return Split(torch.from_numpy((numbers * GRID).round() / GRID).float(), torch.from_numpy(self.labels).long())


class Parts(DataSource):
    """A subclass makes another rung of the ladder, by changing `difficulty` or `tested_on`."""

    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"objects": 3, "clutter": 0, "noise": 0.05}  # clutter: the share of real parts that it replaces
    tested_on: dict[str, float] = {}  # where the test scenes differ from the others
    column = 20

    def load(self, data_dir: Path) -> Dataset:
        return self.generate(0)

    def generate(self, seed: int) -> Dataset:
        """A seed's own objects, and scenes of them."""
        streams = [RandomState((5 * seed + n) % 2**32) for n in range(5)]  # its numbers never change
        world, usual = make_world(streams[0]), Parts.difficulty | self.difficulty
        train, validation, familiar = (draw(world, n, streams[i], **usual) for i, n in enumerate(SCENES.values(), 1))
        test = draw(world, SCENES["test"], streams[4], **usual | self.tested_on) if self.tested_on else familiar
        guesses, wholes = oracle(world, test, usual["noise"])
        novel = Unfamiliar(test.as_split().sample, SCENES["test"]) if self.tested_on else None
        return Dataset(
            tuple(map(str, range(CLASSES))),
            train.as_split(),
            familiar.as_split(),
            validation=validation.as_split(),
            unfamiliar=novel,
            origin=Origin({name: f"its {name} set" for name in SCENES}),
            truth=Truth(*(torch.from_numpy(array).long() for array in (test.wholes, guesses, wholes))),
            world=self.generate,
        )


def make_world(random: RandomState) -> World:
    owns = np.zeros((CLASSES, KINDS), dtype=bool)
    while len(np.unique(owns, axis=0)) < CLASSES:
        rounds = np.concatenate([random.permutation(KINDS) for _ in range(CLASSES * PARTS // KINDS)])
        owns = (rounds.reshape(CLASSES, PARTS, 1) == np.arange(KINDS)).any(1)
    return World(owns, *_similarities(random, owns.shape, PART_REACH))


def draw(
    world: World, count: int, random: RandomState, objects: float, clutter: float, noise: float, turns: float = 1
) -> Scenes:
    """`turns` is the share of a whole turn that objects take."""
    scenes, kinds = np.arange(count)[:, None], np.arange(KINDS)
    labels = random.rand(count, CLASSES).argsort(1)[:, : int(objects)]
    claims = world.owns[labels] * (1 + random.rand(*labels.shape, KINDS))  # [N, objects, kinds]
    winner, is_real = claims.argmax(1), claims.any(1) & (random.rand(count, KINDS) >= clutter)
    # Clutter is a part of any class that owns its kind, from an object of its own, so it looks like any other part.
    owners = world.owns.T.nonzero()[1].reshape(KINDS, -1)
    stray = owners[kinds, random.randint(owners.shape[1], size=(count, KINDS))]
    classes = np.where(is_real, labels[scenes, winner], stray)
    source = np.where(is_real, winner, labels.shape[1] + kinds)  # [N, kinds], among the poses below

    poses = _similarities(random, (count, labels.shape[1] + KINDS), OBJECT_REACH, turns)
    turn, place = (numbers[scenes, source] for numbers in poses)
    errors = noise * (random.randn(2, count, KINDS) + 1j * random.randn(2, count, KINDS))
    part = turn * world.turn[classes, kinds] + errors[0], turn * world.offset[classes, kinds] + place + errors[1]
    return Scenes(*part, labels, np.where(is_real, classes, -1))


def oracle(world: World, scenes: Scenes, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The classes and wholes that one finds by knowing the relations, and counting votes that coincide."""
    classes, kinds = np.arange(CLASSES)[:, None], world.owns.nonzero()[1].reshape(CLASSES, PARTS)
    turn = scenes.turn[:, kinds] / world.turn[classes, kinds]
    votes = np.stack([turn, scenes.place[:, kinds] - turn * world.offset[classes, kinds]], -1)  # [N, classes, parts, 2]
    distances = (abs(votes - votes[:, :, [other]]) ** 2 for other in range(PARTS))
    support = np.sum([np.exp(-distance.sum(-1) / (16 * noise**2)) for distance in distances], 0)  # by the others
    guesses = (-support.max(2)).argsort(1)[:, : scenes.labels.shape[1]]
    by_kind = np.zeros((len(guesses), CLASSES, KINDS))
    by_kind[:, classes, kinds] = support * (guesses[..., None] == classes.T).any(1)[..., None]  # of those found
    return guesses, by_kind.argmax(1)


def _similarities(
    random: RandomState, shape: tuple[int, ...], reach: float, turns: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    turn = random.uniform(0.8, 1.2, shape) * np.exp(1j * np.pi * turns * random.uniform(-1, 1, shape))
    return turn, reach * np.sqrt(random.rand(*shape)) * np.exp(2j * np.pi * random.rand(*shape))

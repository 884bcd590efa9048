"""The probes that every run ends with, on a fixed subset of the test images, as its record keeps them."""

from typing import Any

from capsbench.data.dataset import Split
from capsbench.extensions.finding import Extension
from capsbench.extensions.loading import load_class
from capsbench.probes.probe import Probe
from capsbench.probes.results import Evidence
from capsbench.training.evaluation import Evaluator

IMAGES = 500


def gather_evidence(evaluator: Evaluator, test: Split, may_distort: bool = True) -> Evidence:
    """A frozen backbone would have to encode each distorted image, which takes longer than its whole run."""
    scenes = test.sample(IMAGES)

    def measured(name: str) -> dict[float, Any]:
        probe = load_class(Extension("probe", name), Probe)(evaluator, scenes)
        return {strength: probe(strength) for strength in probe.default_strengths()}

    layers, scores = list(measured("couplings").values()), evaluator.score(scenes)
    found: dict[str, Any] = {
        "accuracy": scores.accuracy,
        "presence": scores.presence.gather(1, scores.labels).mean().item(),
    }
    if may_distort and not scenes.is_capsules:
        shuffled, turned = measured("shuffle")[4], measured("rotation")
        found |= {f"shuffled_{name}": value for name, value in shuffled.items()}
        found["rotation_accuracy"] = {int(angle): own["accuracy"] for angle, own in turned.items()}
    return Evidence(images=len(scenes.labels), **found, **(_of_routing(layers) if layers else {}))


def _of_routing(layers: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "couplings_seen": layers[-1]["entropy"] is not None,
        "coupling_entropy": layers[-1]["entropy"] or [],
        "coupling_variation": layers[-1]["variation"] or [],
        "dead_capsules": layers[0]["dead_children"],
        "layers": layers,
        "uniform_accuracy": layers[-1]["accuracy"],
    }

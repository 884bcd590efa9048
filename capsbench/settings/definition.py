"""The settings of one run, and the name that they give it."""

import hashlib
import json
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from capsbench.extensions.finding import TIMM, TORCHVISION, Extension, builtin
from capsbench.extensions.fingerprint import fingerprint

# Raise this when a change to the code changes what the same settings compute.
PROTOCOL_VERSION = 1
TUNING_SEED = 1_000_003  # kept for tuning; no table of test accuracy shows it
# Left out of a run's id: these only name things, and `data_hash` covers the data that they choose.
LABELS = {"preset", "dataset", "data_path", "router_path", "paths", "start_from"}
LABELS |= {"group", "label_column", "exact_labels", "as_given"}
EXTENSIBLE = ("router", "dataset", "model", "backbone", "loss", "optimiser")  # each names an extension of its kind
POSE_DIM, DECODER_WIDTHS = 16, (512, 1024)  # of a class's capsule, and of the decoder's hidden layers
WARM_UP = 0.05  # of the steps, under the cosine schedule
DECAY, DECAY_STEPS, LEAST_RATE = 0.96, 2000, 1e-6  # under the exponential one, as in Sabour et al.'s code

Option = bool | int | float | str | None | list[Any]
Count = Annotated[int, Field(ge=1, le=10_000_000)]
Side = Annotated[int, Field(ge=1, le=1024)]


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Settings(BaseModel):
    """Users may choose the fields that have a description; the others are derived.

    Defaults are left out of the hash, so that a new setting keeps old names valid.
    A default must therefore never change: change the presets instead.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    router: str = Field("dynamic", description="A router's name, or its .py file.")
    dataset: str = Field(
        "mnist", description="A data set's name or .py file, your own folder or file, or torchvision:NAME."
    )
    preset: Literal["quick", "small", "standard", "paper", "matrix", "matrix-small"] = Field(
        "standard", description="The recipe that the other settings start from."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Fixes starting weights, batch order and augmentation.")

    epochs: Count | None = Field(30, description="Passes over the training set.")
    max_steps: Count | None = Field(None, description="Shorten the whole schedule to this many steps.")
    batch_size: Count = Field(128, description="Images a step.")
    lr: float = Field(1e-3, gt=0, description="The peak learning rate.")
    optimiser: str = Field("adam", description="An optimiser's name, or its .py file.")
    weight_decay: float = Field(0.0, ge=0, description="Of all parameters. By default 0, and 0.01 for adamw.")
    momentum: float = Field(0.9, ge=0, lt=1, description="For sgd.")
    schedule: Literal["cosine", "exponential"] = Field("cosine", description="How the learning rate falls.")
    loss: str = Field("margin", description="A classification loss's name, or its .py file.")
    read_out: Literal["fixed", "learned"] = Field(
        "fixed", description="Presence as the network gives it, or with a learned steepness and level."
    )
    recon_weight: float = Field(0.0005, ge=0, description="Weight of the reconstruction loss; 0: no decoder.")
    decoder: Literal["masked", "unmasked"] = Field("masked", description="Decode one class's pose, or all.")
    precision: Literal["float32", "bf16"] = Field(
        "float32", description="By default bf16 on the tuned path of a card that has it, else float32."
    )
    path: Literal["tuned", "plain"] = Field("tuned", description="The fast code, or the eager reference.")

    model: str = Field("capsnet", description="The whole network: a name, or a .py file.")
    backbone: str = Field(
        "conv", description="What lies under the primary capsules: a name, a .py file, timm:NAME or torchvision:NAME."
    )
    backbone_size: Side = Field(112, description="The side in pixels to which a timm backbone resizes the images.")
    backbone_lr: float = Field(
        0.0, ge=0, description="Fine-tune a timm backbone at this peak rate. By default it is frozen."
    )
    start_from: str | None = Field(None, description="A run, whose weights this one starts from wherever they fit.")
    channels: int = Field(256, ge=4, le=4096, description="Width of the backbone.")
    types: int = Field(32, ge=1, le=4096, description="Primary capsules at each position.")
    capsule_layers: int = Field(1, ge=1, le=8, description="Routed layers. All but the last are convolutional.")
    hidden_types: int | None = Field(
        None, ge=1, le=4096, description="Capsules at each position of those. By default types."
    )
    padding: Literal["valid", "same"] = Field("valid", description="Padding of the two 9x9 convolutions.")
    stride: int | None = Field(
        1, ge=1, le=64, description="Of the first convolution. For your own images, by their size."
    )
    scale_votes: bool = Field(False, description="Scale the votes by classes / 10. On for your own data.")
    primary_divisor: float = Field(1.0, gt=0, description="Divides the primary convolution's output.")
    init: Literal["default", "truncated"] = Field("default", description="PyTorch's, or the paper's.")

    image_size: Side | None = Field(None, description="Resize your own images to this side, in pixels.")
    scenes: int | None = Field(
        None, ge=2, le=4, description="Paste this many images of different classes into each scene."
    )
    shift: int = Field(2, ge=0, le=1024, description="Largest random shift in training, in pixels.")
    flip: bool = Field(False, description="Mirror training images at random.")
    jitter: bool = Field(False, description="Vary brightness and contrast in training.")
    crop: Side | None = Field(None, description="Train and test on crops of this side, in pixels.")
    standardise: Literal["none", "dataset", "image"] = Field("none", description="Of the encoder's input.")
    validation: bool = Field(True, description="Hold out a fixed tenth of the training set.")
    balance: bool = Field(False, description="Draw each class equally often in training.")
    group: str | None = Field(
        None, description="A column whose values no split may part, or none. By default, one such as patient_id."
    )
    label_column: str | None = Field(None, description="The column that holds the classes, where several could.")
    exact_labels: bool = Field(False, description="Labels such as a and A are two classes, and no slip.")
    folds: int | None = Field(None, ge=2, le=100, description="Cross-validate. Each seed tests on another fold.")
    redraw: bool = Field(False, description="Each seed draws its own world of generated data, as parts has.")
    test_limit: Count | None = Field(None, description="Score only this many test images, a fixed choice.")

    options: dict[str, Option] = {}  # the router's own, where they differ from its defaults
    router_source: str | None = None  # the whole file, for a router that is not built in
    router_fingerprint: str | None = None  # of its code. Without one, a run is named by the text itself.
    router_path: str | None = None
    sources: dict[str, str] = {}  # the same for the other kinds of extension
    paths: dict[str, str] = {}
    fold: int | None = None  # for a trial of the tuning: the seed whose fold it has
    input: Literal["images", "capsules"] = "images"  # what the data set holds
    data_hash: str = ""
    backbone_sha256: str = ""  # of a pretrained backbone's weights
    start_sha256: str = ""  # of those of the run that it starts from
    data_path: str | None = None
    as_given: bool = False  # for a run of format 3 or before: its splits may share images and subjects
    protocol_version: int = 1  # of the code that computes the run

    @property
    def run_id(self) -> str:
        texts = {"sources", "router_source"} if self.router_fingerprint else {"sources"}
        shaping = self.model_dump(exclude=LABELS | texts | {"protocol_version"}, exclude_defaults=True)
        # A data set's code counts by what it gives, which is in `data_hash`.
        shaping |= {f"{kind}_code": fingerprint(source) for kind, source in self.sources.items() if kind != "dataset"}
        return digest([self.protocol_version, shaping])[:12]

    @property
    def is_tuning(self) -> bool:
        return self.seed == TUNING_SEED

    @property
    def is_pretrained(self) -> bool:
        return self.backbone.startswith(TIMM)

    @property
    def is_on_own_data(self) -> bool:
        """Such images may be private."""
        if self.data_path:
            return not self.data_path.startswith(TORCHVISION)
        return "dataset" in self.paths or self.dataset not in builtin("dataset")

    @property
    def is_frozen(self) -> bool:
        return self.is_pretrained and not self.backbone_lr

    @property
    def has_router(self) -> bool:
        return self.takes("router")

    @property
    def has_decoder(self) -> bool:
        return self.takes("recon_weight") and self.recon_weight > 0

    @property
    def last_types(self) -> int:
        """Of the capsules that are routed to the classes."""
        return (self.hidden_types or self.types) if self.capsule_layers > 1 else self.types

    @property
    def method_extension(self) -> Extension:
        """What a row of a table is: the router, or else a network that has none."""
        return self.extension("router" if self.has_router else "model")

    @property
    def method(self) -> str:
        return self.method_extension.label

    @property
    def data_reference(self) -> str:
        return self.data_path or self.extension("dataset").reference

    def takes(self, name: str) -> bool:
        """Whether this setting means anything to the network."""
        return name not in _lacked(self.model, self.sources.get("model"))

    def extension(self, kind: str) -> Extension:
        if kind == "router":
            return Extension(kind, self.router, self.router_source, self.router_path)
        return Extension(kind, getattr(self, kind), self.sources.get(kind), self.paths.get(kind))

    def with_extension(self, extension: Extension) -> "Settings":
        kind, name, source, path = extension
        if kind == "router":
            code = {"router_source": source, "router_fingerprint": source and fingerprint(source)}
            return self.model_copy(update={kind: name, "router_path": path} | code)
        sources, paths = (
            {key: value for key, value in (known | {kind: own}).items() if value is not None}
            for known, own in ((self.sources, source), (self.paths, path))
        )
        return self.model_copy(update={kind: name, "sources": sources, "paths": paths})


def network_settings() -> tuple[str, ...]:
    """Those that only a network can give a meaning: all that the CapsNet takes. One that a network lacks is refused."""
    return Extension("model", "capsnet").declared("takes", ())


@cache
def _lacked(model: str, source: str | None) -> set[str]:
    return {*network_settings()} - {*Extension("model", model, source).declared("takes", ())}


CHOICES = {name: field for name, field in Settings.model_fields.items() if field.description}

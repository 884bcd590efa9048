"""A run's settings, from a user's choices or from a record. They lack only the hash of the data."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from capsbench.console import say
from capsbench.data.arrays import is_capsules_file
from capsbench.errors import UserError, invalid
from capsbench.extensions.finding import TIMM, TORCHVISION, Extension, builtin, find, noun
from capsbench.extensions.loading import is_trusted, load_class
from capsbench.model.backbone import Backbone
from capsbench.model.losses import Loss
from capsbench.model.networks import Network
from capsbench.records.schema import Record
from capsbench.routing.registry import check_options, lacking_options, router_class
from capsbench.settings import definition
from capsbench.settings.choices import OPTION, Choices, router_options
from capsbench.settings.definition import EXTENSIBLE, Settings, network_settings
from capsbench.settings.names import FoundData, find_dataset
from capsbench.settings.presets import ONLY_IF_TAKEN, preset_values, recipe_of
from capsbench.training.optimiser import Optimiser

T = TypeVar("T")
IMAGE_SETTINGS = ("image_size", "stride", "shift", "flip", "jitter", "crop", "scenes")
# Each kind's base class, and the settings that mean something only if the one chosen takes them.
PARTS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "model": (Network, network_settings()),
    "backbone": (Backbone, ("padding", "stride", "backbone_size", "backbone_lr")),
    "optimiser": (Optimiser, ("weight_decay", "momentum")),
    "loss": (Loss, ()),
}


class CannotRun(UserError):
    """A router or a network cannot run on a data set. A study leaves that cell out."""


def each_that_can_run(cells: Iterable[Callable[[], T]]) -> list[T]:
    """Says why the others are left out, and refuses if that is all of them."""
    found, reasons = [], dict[str, None]()
    for cell in cells:
        try:
            found.append(cell())
        except CannotRun as error:
            reasons[str(error)] = None
    if not found:
        raise UserError(next(iter(reasons)))
    for reason in reasons:
        say(f"{reason} It has no score there.")
    return found


def resolve(choices: Choices, bf16: bool = False) -> Settings:
    """Refuses any choice that would be ignored. `bf16` says whether the device has it."""
    settings, idle = resolve_leniently(choices, bf16)
    if idle:
        raise UserError(next(iter(idle.values())))
    return settings


def resolve_leniently(choices: Choices, bf16: bool = False) -> tuple[Settings, dict[str, str]]:
    """The settings without the choices that do not apply, and for each of those a message."""
    data = find_dataset(choices.get("dataset", "mnist"))
    preset_name = choices.get("preset", "standard")
    holds = _input_of(data)
    model = find("model", choices.get("model", "capsnet"))
    is_pretrained = str(choices.get("backbone")).startswith(TIMM) and "backbone" in model.declared("takes", ())
    preset = preset_values(preset_name, data.extension, holds, is_pretrained, bool(choices.get("scenes")))
    preset |= {"input": holds}
    extensions, defaults, reasons = _parts(preset | choices)
    if (takes := extensions[0].declared("input", "images")) != holds:
        raise CannotRun(f"The {extensions[0].title} takes {takes}, and {data.name} holds {holds}.")
    if holds == "capsules":
        reasons |= dict.fromkeys(IMAGE_SETTINGS, f"{data.name} holds capsules")
    if is_pretrained:
        reasons |= dict.fromkeys(("channels", "standardise"), "a pretrained backbone has its own")
        if data.path and not data.path.startswith(TORCHVISION) and Path(data.path).suffix != ".npz":
            defaults["image_size"] = (preset | choices)["backbone_size"]  # or files would be read at 32 px
    if choices.get("scenes") and choices.get("folds"):
        raise UserError("Scenes share their photographs, so they cannot be dealt into folds.")
    if choices.get("scenes") and choices.get("recon_weight"):
        raise UserError("A decoder cannot draw the photographs of a scene apart. Leave out --recon-weight.")
    if (preset | choices)["recon_weight"] == 0:
        reasons.setdefault("decoder", "a reconstruction weight of 0 leaves no decoder")
    if (preset | choices)["capsule_layers"] == 1:
        reasons.setdefault("hidden_types", "one routed layer has no hidden capsules")
    if load_class(extensions[0], Network).is_calibrated((preset | choices)["capsule_layers"]):
        reasons[OPTION + "weight_std"] = "in a stack, each layer's W is calibrated on the training images"
    if data.path is None:
        reasons["image_size"] = f"{data.name} has its own size{', which --backbone-size enlarges' * is_pretrained}"
    if data.path is None or data.path.startswith(TORCHVISION):
        reasons |= dict.fromkeys(("group", "label_column", "exact_labels"), f"{data.name} has no columns")
    if "router" in reasons:
        if preset["options"] and not is_pretrained:
            raise UserError(f"The {preset_name} preset is a recipe for routers, and {reasons['router']}.")
        preset["options"] = {}
        reasons |= {OPTION + name: reasons["router"] for name in router_options(choices)}
    idle = {n: f"{n.removeprefix(OPTION)} does not apply: {why}." for n, why in reasons.items() if n in choices}

    chosen = {name: value for name, value in choices.items() if name not in idle and not name.startswith(OPTION)}
    values: Choices = (
        preset | defaults | chosen | {"data_path": data.path, "protocol_version": definition.PROTOCOL_VERSION}
    )
    values |= {name: definition.CHOICES[name].default for name in ONLY_IF_TAKEN if name in reasons}
    if "epochs" in chosen and "max_steps" not in chosen:
        values["max_steps"] = None  # epochs replace a preset's fixed number of steps
    if values["hidden_types"] == values["types"] and preset["hidden_types"] is None:
        values["hidden_types"] = None
    if "precision" not in chosen and values["path"] == "tuned" and bf16:
        values["precision"] = "bf16"
    if holds == "capsules" and values["standardise"] == "image":
        raise UserError("Capsules cannot be standardised by image. Use --standardise dataset or none.")
    if values["path"] == "plain" and values["precision"] != "float32":
        raise UserError("The plain path is float32. For bf16, use the tuned path.")
    if "router" not in reasons:
        extensions.append(router := find("router", values["router"]))
        if holds == "capsules" and router_class(router).needs_grid:
            raise CannotRun(f"The {router.title} needs children on a grid, and those of {data.name} lie on none.")
        options = router_options({name: value for name, value in choices.items() if name not in idle})
        values["options"], lacking = _options(router, values, options)
        idle |= lacking
    extensions.append(data.extension._replace(name=data.name) if data.extension else Extension("dataset", data.name))
    try:
        settings = Settings(**{name: value for name, value in values.items() if name not in EXTENSIBLE})
    except ValidationError as error:
        raise invalid(error) from error
    for extension in extensions:
        settings = settings.with_extension(extension)
    return settings, idle


def all_options(settings: Settings) -> dict[str, Any]:
    """The router's options, its defaults included."""
    if not settings.has_router:
        return {}
    kind = router_class(settings.extension("router"))
    return check_options(settings.router, kind, settings.options).model_dump(mode="json")


def own_settings(record: Record, trust_source: bool, data_path: Path | None = None) -> Settings:
    """For using a run again."""
    settings = record.settings
    sources = {kind: source for kind in EXTENSIBLE if (source := settings.extension(kind).source)}
    if not trust_source and (foreign := [kind for kind, source in sources.items() if not is_trusted(source)]):
        raise UserError(
            f"The run {record.run_id} carries the Python source of a {noun(foreign[0])} that you have not run before. "
            f"Read {'router_source' if foreign[0] == 'router' else 'sources'} in its record, then pass "
            "--trust-source (in Python, trust_source=True)."
        )
    return settings.model_copy(update={"data_path": str(data_path.resolve())}) if data_path else settings


def with_present_code(settings: Settings) -> Settings:
    """A record holds neither the harness nor what ships with it. If those have changed, so does the run's name."""
    for kind, name, source, _ in map(settings.extension, EXTENSIBLE):
        if source is None and name in builtin(kind) and (kind != "router" or settings.has_router):
            settings = settings.with_extension(find(kind, name))
    return settings.model_copy(update={"protocol_version": definition.PROTOCOL_VERSION})


def _input_of(data: FoundData) -> str:
    if data.extension:
        return data.extension.declared("input", "images")
    return "capsules" if is_capsules_file(Path(str(data.path))) else "images"


def _parts(values: Choices) -> tuple[list[Extension], Choices, dict[str, str]]:
    """The extensions that apply, their defaults, and why each setting that none of them takes is idle."""
    extensions, defaults, reasons = [], Choices(), dict[str, str]()
    for kind, (base, optional) in PARTS.items():
        if kind not in reasons:
            extensions.append(extension := find(kind, values[kind]))
            found = load_class(extension, base)
            defaults |= getattr(found, "defaults", {})
            reasons = {n: f"the {extension.title} takes no {n}" for n in optional if n not in found.takes} | reasons
    return extensions, defaults, reasons


def _options(router: Extension, values: Choices, chosen: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    kind = router_class(router)
    known, recipe = kind.Options.model_fields, recipe_of(router, values["preset"])
    if lacked := sorted(values["options"].keys() - known):
        raise UserError(
            f"The {values['preset']} preset is not defined for the {router.title}: it needs the option "
            f"{lacked[0]}, which belongs to dynamic routing and its one-pass form. Use --preset standard."
        )
    if others := sorted((kind.tunable.keys() - {"loss"} | recipe.keys()) - known.keys()):
        raise UserError(f"The {router.title} names {others[0]!r} in `tunable` or `recipe`, but has no such option.")
    lacking = {OPTION + option: text for option, text in lacking_options(router.name, kind, chosen).items()}
    options = recipe | values["options"] | {option: value for option, value in chosen.items() if option in known}
    return check_options(router.name, kind, options).model_dump(mode="json", exclude_defaults=True), lacking

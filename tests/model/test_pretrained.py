"""Heads on pretrained backbones, scenes of photographs, and runs that start from others."""

import json
import warnings
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import capsbench
from capsbench import UserError
from capsbench.data.photographs import photograph_scenes
from capsbench.model import encoders
from capsbench.model.backbone import primary_grid
from capsbench.model.features import Features
from capsbench.probes.routes import patch_owners
from capsbench.runs.resolve import resolve
from capsbench.settings.study import declare

from helpers import CPU, ROOT, RUNS, browser_page, load, records, tables_of, train

SEVEN = ROOT / "examples/seven.png"
SMALL_VIT = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
HEAD = {"dataset": "digits", "preset": "quick", "backbone_size": 24, "max_steps": 4, "mlflow": False, "device": "cpu"}


def backbone(name="vit", architecture="vit_tiny_patch16_224", arguments=SMALL_VIT):
    """A tiny model of timm, saved as the hub holds one."""
    model = timm.create_model(architecture, **arguments)
    Path(name).mkdir(exist_ok=True)
    save_file({key: x.contiguous() for key, x in model.state_dict().items()}, f"{name}/model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    Path(name, "config.json").write_text(json.dumps(config))
    encoders.load_encoder.cache_clear()
    return f"timm:local-dir:{name}"


@pytest.fixture
def encoded(monkeypatch):
    """How many images each call of an encoder had."""
    counts, forward = [], encoders.Encoder.forward
    monkeypatch.setattr(encoders.Encoder, "forward", lambda self, x: counts.append(len(x)) or forward(self, x))
    return counts


def test_features_are_computed_once_and_the_run_predicts_explores_and_is_attacked(cli, encoded):
    head = HEAD | {"backbone": backbone(), "max_steps": 60}
    run = capsbench.train(**head)
    assert 1797 <= sum(encoded) < 1810 and run.settings.options["shared_weights"]
    assert len(run.settings.backbone_sha256) == 64 and run.metrics.flops > 100_000
    assert not any("stem" in name for name in load_file(RUNS / run.run_id / "weights.safetensors"))
    encoded.clear()
    capsbench.train(**head, router="em", folds=2), capsbench.train(**head, model="max-pool", seed=1)
    assert sum(encoded) < 10

    test, model = load("digits").test, capsbench.load(run.run_id)
    stored = load_file(RUNS / run.run_id / "predictions.safetensors")["presence"]
    torch.testing.assert_close(model(test.images.movedim(3, 1) / 255).presence, stored, rtol=0, atol=5e-3)
    assert "seven.png" in cli("predict", run.run_id, SEVEN).out and cli("explore", run.run_id, "--image", SEVEN)
    found = capsbench.evaluate(run.run_id, probes="fgsm", strengths=[0, 0.1], images=100, mlflow=False).accuracy
    assert found[1] < found[0] - 0.1
    assert f"(weights {run.settings.backbone_sha256[:12]}), frozen" in " ".join(
        cli("report", "--section", "methods").out.split()
    )

    backbone()  # other weights, under the same name
    assert capsbench.train(**head).run_id != run.run_id
    with pytest.raises(UserError, match="no longer those"):
        capsbench.load(run.run_id)


def test_an_interrupted_encoding_resumes_to_the_same_features_and_a_changed_image_is_not_found(encoded):
    encoder, images = encoders.load_encoder(backbone(), 24), load("digits").test.images[:100]

    def stop_at_64(done, total):
        if done == 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Features(encoder, Path("cut")).add(images, CPU, stop_at_64)
    (file,) = Path("cut").rglob("*.float16")
    file.write_bytes(file.read_bytes()[:-7])
    encoded.clear()
    (features := Features(encoder, Path("cut"))).add(images, CPU, lambda *_: None)
    assert encoded == [32, 32, 4]
    Features(encoder, Path("whole")).add(images, CPU, lambda *_: None)
    assert file.read_bytes() == next(Path("whole").rglob("*.float16")).read_bytes()
    pixels = images[[70, 3]].movedim(3, 1) / 255
    torch.testing.assert_close(features.of(pixels).float(), encoder(pixels), rtol=0, atol=5e-3)
    assert features.of(pixels + 1e-4) is features.of(pixels.flip(2)) is features.of(pixels.requires_grad_()) is None


def test_fine_tuning_has_a_rate_of_its_own_and_leaves_the_frozen_model_alone():
    name = backbone()
    before = {key: x.clone() for key, x in encoders.load_encoder(name, 24).state_dict().items()}

    def moved(rate):
        run = capsbench.train(**HEAD | {"max_steps": 2}, backbone=name, backbone_lr=rate)
        after = load_file(RUNS / run.run_id / "weights.safetensors")
        return max((after[f"stem.encoder.{key}"] - x).abs().max() for key, x in before.items())

    assert 0 < moved(1e-5) < 3e-5 < 3e-4 < moved(1e-3) and not Path("data/features").exists()
    torch.testing.assert_close(encoders.load_encoder(name, 24).state_dict(), before)


@pytest.mark.parametrize(
    ("architecture", "arguments", "shape"),
    [
        ("test_resnet", {}, (2, 2, 96)),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}, (8, 8, 16)),
        ("vit_small_patch14_reg4_dinov2", SMALL_VIT, (8, 8, 16)),
    ],
)
def test_tokens_lie_on_their_grid_in_any_of_timms_layouts(architecture, arguments, shape):
    assert encoders.load_encoder(backbone("other", architecture, arguments), 64).shape == shape


@pytest.mark.parametrize("model", ["linear-probe", "max-pool", "attention-pool", "efficient-probe", "cnn-matched"])
def test_each_rival_learns(model):
    head = HEAD | {"max_steps": 150, "lr": 0.03}
    assert capsbench.train(**head, backbone=backbone(), model=model).metrics.test_accuracy > 0.3


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"backbone": "timm"}, "Name one of timm's models"),
        ({"backbone": "timm:nosuch"}, "no pretrained model 'nosuch'"),
        ({"backbone": "timm:resnet10t.c3_in1k"}, "hf download timm/resnet10t.c3_in1k"),
        ({"backbone_size": 3}, "cannot take a --backbone-size of 3"),
        ({"image_size": 64}, "--backbone-size"),
        ({"standardise": "image"}, "has its own"),
        ({"preset": "paper"}, "a backbone of its own"),
        ({"backbone": "conv"}, "backbone_size does not apply"),
        ({"scenes": 2, "folds": 2}, "cannot be dealt into folds"),
    ],
)
def test_what_cannot_be_done_is_named(choices, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=message):
        capsbench.train(**HEAD | {"backbone": backbone()} | choices)


def test_fault_51_sizing_a_backbone_that_loads_weights_makes_no_noise():
    Path("loaded.py").write_text(
        "import torch\nfrom capsbench import Backbone\n\n\nclass Loaded(Backbone, torch.nn.Conv2d):\n"
        "    def __init__(self, colours, channels):\n        super().__init__(colours, 4, 3, bias=False)\n"
        "        self.load_state_dict({'weight': torch.ones(4, colours, 3, 3, device='cpu')})\n"
    )
    with warnings.catch_warnings(action="error"):
        assert [primary_grid(resolve({"backbone": "loaded.py"}), (1, s, s))[1] for s in (20, 200)] == [9, 99]


def test_fault_48_a_run_starts_from_another_wherever_its_weights_fit(capsys):
    first = train(max_steps=150)
    longer = train(max_steps=2, lr=1e-6, start_from=first.run_id[:6])
    assert longer.settings.start_from == first.run_id and longer.settings.start_sha256 == first.weights_sha256
    assert longer.metrics.test_accuracy == first.metrics.test_accuracy > train(max_steps=2).metrics.test_accuracy
    digits = load("digits").train
    other = train(dataset=(digits.images[:200], digits.labels[:200] % 2), lr=1e-9, start_from=first.run_id)
    stems = (load_file(RUNS / run.run_id / "weights.safetensors")["stem.0.weight"] for run in (first, other))
    torch.testing.assert_close(*stems)
    assert "fit router.weight" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(UserError, match="none of its weights fit"):
        train(model="cnn", types=None, start_from=first.run_id)


def test_a_scene_shows_half_of_each_of_its_own_splits_photographs_and_knows_each_pixels_owner():
    source = load("digits")
    marked = [
        capsbench.Split((10 * s.labels + mark).byte().view(-1, 1, 1, 1).expand(-1, 8, 8, 1), s.labels)
        for s, mark in ((source.train, 1), (source.test, 2))
    ]
    scenes = photograph_scenes(capsbench.Dataset(source.classes, *marked), 3)
    (images, labels), owners = scenes.test, scenes.truth.wholes
    assert images.shape == (len(source.test.labels) // 3, 14, 14, 1) and set(
        (scenes.train.images % 10).unique().tolist()
    ) == {1, 8}
    assert torch.equal(images[..., 0], torch.where(owners < 0, 128, 10 * owners + 2))
    assert (owners[:, None] == labels[..., None, None]).sum((2, 3)).min() >= 32 and labels.sort().values.diff().all()
    assert patch_owners(torch.tensor([[[3, 3, 3, 5], [3, -1, 5, -1]]]), (1, 2)).tolist() == [[3, -1]]


def test_scenes_score_the_assignment_of_patches_and_are_a_data_set_of_their_own():
    for scenes in (2, None):
        train(scenes=scenes, max_steps=200, test_limit=None)
    assigned = next(record.evidence.assignment for record in records() if record.settings.scenes)
    assert assigned.by_pass[0] == pytest.approx(0.1) and assigned.from_classes == pytest.approx(0.5)
    assert len(assigned.by_pass) == 3 and 0.1 < assigned.chance < 0.2
    assert next(rows for name, rows in tables_of(records()).items() if "assignment" in name)[0][0].startswith(
        "digits (scenes=2)"
    )


def test_the_board_has_every_router_that_images_can_take_and_the_rivals():
    grid = declare("pretrained").grids[0]
    assert {"slot-attention", *declare("leaderboard").grids[0]["router"]} == {*grid["router"]}
    assert {"linear-probe", "max-pool", "attention-pool"} < {*grid["model"]}


@pytest.mark.slow
def test_the_explorer_shows_the_assignment_on_the_picture(cli):
    capsbench.train(**HEAD, backbone=backbone(), scenes=2)
    cli("explore")
    with browser_page() as page:
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        page.goto(Path("explorer.html").resolve().as_uri())
        panels = page.locator("#panels canvas")
        assert panels.count() == 2 and "data:image/png" in panels.last.get_attribute("style")
        assert "The truth" in page.inner_text("#panels")


@pytest.mark.slow
def test_an_entry_on_pretrained_features_is_timed_ranked_and_verified(cli, monkeypatch):
    Path("tiny.toml").write_text(
        f"version=1\nrouter=['none']\nmodel=['capsnet','max-pool']\npreset='quick'\ndataset='digits'\nseeds=3\ntrials=3\n"
        f"backbone='{backbone()}'\nbackbone_size=24\nmax_steps=40\n"
    )
    for module in ("settings.entry", "api.entries"):
        monkeypatch.setattr(f"capsbench.{module}.PRETRAINED", "tiny.toml")
    monkeypatch.setattr("capsbench.api.results.PUBLISHED_DIR", Path("published"))
    cli("matrix", "tiny.toml", "--results-dir", "published", "--no-mlflow", "--jobs", 2)
    out = cli("enter", "slot-attention", "--pretrained", "--no-mlflow").out
    assert "slot-attention ranks" in " ".join(out.split()) and "1.00×" in out
    assert "FAIL" not in cli("verify", "entries/slot-attention-pretrained").out

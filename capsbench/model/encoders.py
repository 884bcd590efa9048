"""timm's pretrained models, as encoders of images into tokens on a grid."""

import hashlib
import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsbench.errors import UserError, describe
from capsbench.extensions.finding import TIMM
from capsbench.model.layers import TunedLinear


class Encoder(nn.Module):
    """Resizes and normalises images [B, C, H, W] as the model expects, and gives its tokens [B, h, w, channels]."""

    sha256: str  # of its weights as published, before any are resized for the side
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, side: int) -> None:
        super().__init__()
        self.model, self.side = model, side
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(vars(model)["pretrained_cfg"][name])[:, None, None])
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.bias is not None:
                layer.__class__ = TunedLinear
        self.eval().requires_grad_(False)
        self.shape = tuple(self(torch.zeros(1, 3, side, side)).shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        resized = F.interpolate(
            images, (self.side, self.side), mode="bicubic", antialias=max(images.shape[2:]) > self.side
        )
        tokens = self.model.forward_features((resized - self.mean) / self.std)  # type: ignore[operator]
        if tokens.dim() == 3:  # class and register tokens lie on no grid
            patches = tokens[:, getattr(self.model, "num_prefix_tokens", 0) :]
            tokens = patches.unflatten(1, (math.isqrt(patches.shape[1]), -1))
        elif getattr(self.model, "output_fmt", "NCHW") != "NHWC":
            tokens = tokens.movedim(1, 3)
        return F.layer_norm(tokens, tokens.shape[3:])


@cache
def load_encoder(reference: str, side: int) -> Encoder:
    """Once in a process. Whoever trains it takes a copy."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        model, total = _create(reference), hashlib.sha256()
        for name, tensor in sorted(model.state_dict().items()):
            total.update(name.encode())
            total.update(tensor.flatten().view(torch.uint8).numpy().data)
        try:
            is_fixed = vars(model)["pretrained_cfg"].get("fixed_input_size")
            encoder = Encoder(_create(reference, img_size=side) if is_fixed else model, side)
        except (RuntimeError, TypeError, AssertionError, ValueError) as error:
            raise UserError(f"{reference} cannot take a --backbone-size of {side}: {describe(error)}") from error
    encoder.sha256 = total.hexdigest()
    return encoder


def _create(reference: str, **size: Any) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise UserError(f"{reference} needs timm: pip install timm.") from error
    name = reference.removeprefix(TIMM)
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **size)
    except OSError as error:
        hub = name.removeprefix("hf-hub:") if ":" in name else timm.get_pretrained_cfg(name).hf_hub_id  # type: ignore[union-attr]
        raise UserError(
            f"The weights of {reference} are not here, and could not be fetched. With a network, `hf download {hub}` "
            f"fetches them into $HF_HOME. Or copy that model's files to a folder, and name {TIMM}local-dir:FOLDER."
        ) from error
    except RuntimeError as error:
        if size:
            raise
        raise UserError(
            f"timm has no pretrained model {name!r}: {error} timm.list_models(pretrained=True) lists them."
        ) from error

"""Any pretrained model of timm, as `timm:NAME`. Each of its tokens makes the capsules of one position."""

from copy import deepcopy

import torch
from torch import Tensor

from capsbench import Backbone, UserError
from capsbench.model.encoders import load_encoder
from capsbench.model.features import Features


class Timm(Backbone):
    """Frozen, its encoder is no part of the network: it is neither trained nor saved, and `features` may stand in."""

    takes = ("backbone", "backbone_size", "backbone_lr", "backbone_sha256")
    primary_kernel, primary_stride, primary_padding = 1, 1, 0

    def __init__(
        self, colours: int, channels: int, backbone: str, backbone_size: int, backbone_lr: float, backbone_sha256: str
    ) -> None:
        super().__init__()
        encoder = load_encoder(backbone, backbone_size)
        if colours not in (1, 3):
            raise UserError(f"{backbone} takes grey or RGB images, and these have {colours} channels.")
        if backbone_sha256 not in ("", encoder.sha256):
            raise UserError(f"The weights of {backbone} are no longer those that this run was made with.")
        self.features: Features | None = None
        if backbone_lr:
            self.encoder = deepcopy(encoder).requires_grad_().train()
        else:
            vars(self)["encoder"] = encoder
            self.capturable = False  # its features are looked up on the host

    def forward(self, images: Tensor) -> Tensor:
        if images.is_meta:
            return images.new_empty(images.shape[0], *self.encoder.shape).movedim(3, 1)
        tokens = self.features.of(images) if self.features else None
        if tokens is None:
            tokens = self.encoder.to(images.device)(images.to(torch.float32))
        return tokens.to(images.dtype).movedim(3, 1)

"""How far a training has come. The run's record holds these fields. Free of torch."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
Curve = list[tuple[int, float]]  # step, and the mean since the point before


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Epoch(Stored):
    epoch: int
    step: int
    lr: float
    train_loss: float
    train_accuracy: Fraction
    validation_accuracy: Fraction | None = None
    spread_margin: float | None = None


class Matched(Stored):
    """With unfamiliar test images: the first epoch at which validation accuracy reached the data set's mark."""

    mark: Fraction
    reached: bool = False
    epoch: int | None = None
    affine_accuracy: Fraction | None = None


class Progress(Stored):
    step: int = 0
    total_steps: int = 0
    train_seconds: float = 0  # in steps alone: no warm-up, evaluation or saving
    history: list[Epoch] = []
    loss_curve: Curve = []
    router_curves: dict[str, Curve] = {}  # what the router logged
    matched: Matched | None = None

    @property
    def place(self) -> str:
        """For a progress bar."""
        loss = f", loss {self.loss_curve[-1][1]:.3g}" if self.loss_curve else ""
        return f"step {self.step:,} of {self.total_steps:,}{loss}"

"""Cross-entropy on raw scores, `-log softmax(logit(p))_true`, as most classifiers are trained."""

from torch import Tensor

from capsbench import Loss
from capsbench.model.losses import softmax_loss


class Softmax(Loss):
    def __call__(self, presence: Tensor, labels: Tensor) -> Tensor:
        return softmax_loss(presence, labels)

"""A loss that is the mean over all the observed targets of an optimiser step."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from td_core.transforms.scalers import nonzero


class StepMean:
    """Weighs each target alike, however the step's targets fall among ranks and batches.

    When batches are accumulated, the step's count is known only after the last. So each batch is
    divided by a stand-in, and the gradients are corrected just before the optimiser uses them.
    """

    def __init__(self) -> None:
        self._stand_in: Tensor | None = None
        self._count = torch.zeros(())

    def add(self, trainer: Trainer, total: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to differentiate and the loss to log, from this rank's sum over ``mask``.

        With class weights, ``mask`` holds each target's weight.
        """
        sizes = (mask.sum(), torch.full_like(total, mask.numel()))
        mine = torch.stack([total.detach(), *(size.to(total.dtype) for size in sizes)])
        if trainer.world_size > 1:  # Lightning's reduce has a barrier, at which the host waits.
            torch.distributed.all_reduce(mine)
        overall, count, size = mine
        divisor = nonzero(count)
        if trainer.accumulate_grad_batches > 1:
            if self._stand_in is None:
                self._stand_in, self._count = size, torch.zeros_like(count)
            divisor, self._count = self._stand_in, self._count + count
        # The gradients are averaged over the ranks, and this needs their sum.
        return total * trainer.world_size / divisor, overall / nonzero(count)

    def correct(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Turn the accumulated gradients into those of the mean."""
        if self._stand_in is None:
            return
        # Lightning has divided each loss by the number of batches.
        factor = trainer.accumulate_grad_batches * self._stand_in
        factor = factor / nonzero(self._count)
        self._stand_in = None
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

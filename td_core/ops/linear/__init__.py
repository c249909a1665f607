"""A linear layer on many rows, with the GELU before it and the GLU after it, if any."""

import torch
from torch import Tensor

from td_core.ops.dispatch.stand_in import StandIn
from td_core.ops.linear import reference, torch_backend

CACHED_WEIGHTS = 2**17  # So many stay in a core's own cache.
# On AMD's CPUs, known by SSE4a, torch's products are so slow that the kernel wins with more.
MOST_WEIGHTS = 2**19 if torch.cpu.get_capabilities().get("sse4a") else CACHED_WEIGHTS
# A call must outweigh its fixed cost.
LEAST_ROWS = 512
LEAST_PRODUCTS = 2**25
LEAST_VALUES = 2**20  # in and out, which is enough even with few products


def _pays(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    rows, weights = x.shape[:-1].numel(), weight.numel()
    large = rows * weights >= LEAST_PRODUCTS or rows * sum(weight.shape) >= LEAST_VALUES
    return large and rows >= LEAST_ROWS and weights <= MOST_WEIGHTS


class Linear(StandIn):
    """See ``reference.run``."""

    def differentiable(self, backend: str, *inputs: Tensor) -> Tensor:
        return self.run(backend, *inputs, gelu=True, glu=True)


linear = Linear(
    "linear",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(70, 20) / 4, draw(70)),
    pays=_pays,
    vectors=("AVX512",),
)

"""Drawing a token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from td_core.checks import positive


@dataclass(frozen=True)
class Sampling:
    """The options of ``TokenModel.generate``, which apply in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature!r}.")
        if self.top_k is not None:
            positive(top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def draw(self, logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """One token for each row of ``logits`` (..., n_tokens)."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, tokens = logits.float().sort(dim=-1, descending=True, stable=True)
        gaps = (logits - logits[..., :1])[..., : self.top_k]
        # A temperature that is 0 in float32 must not make the likeliest token's gap NaN.
        chances = torch.where(gaps == 0, 0, gaps / self.temperature).softmax(-1)
        if self.top_p is not None:
            chances = torch.where(chances.cumsum(-1) - chances < self.top_p, chances, 0)
        ranks = torch.multinomial(chances.flatten(0, -2), 1, generator=generator)
        return tokens.gather(-1, ranks.view(*tokens.shape[:-1], 1))[..., 0]

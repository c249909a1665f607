"""The encoder and readout of a model whose inputs are token ids."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.heads.encoders import LinearEncoder
from td_core.heads.readouts import Readout
from td_core.registry import register


@register("encoder", "token")
@dataclass(eq=False, repr=False, kw_only=True)
class TokenEncoder(LinearEncoder):
    """A learned vector per token. On a lattice, ``embed`` adds one per position of each axis.

    Args:
        n_tokens: The size of the vocabulary.
    """

    n_tokens: int

    def _make_weights(self) -> None:
        positive(n_tokens=self.n_tokens)
        self.table = nn.Embedding(self.n_tokens, self.d_model)
        # The readout uses the same table, and this keeps its first logits near 1.
        nn.init.normal_(self.table.weight, std=self.d_model**-0.5)

    def _embedded(self, x: Tensor, inside: Tensor | None) -> Tensor:
        return torch.where(x >= 0, self.table(x[..., 0].clamp(min=0)), 0)


@register("readout", "tied")
@dataclass(eq=False, repr=False, kw_only=True)
class TiedReadout(Readout):
    """Each token's logit is the product of its vector in the encoder with the stream.

    Args:
        input_len: The steps that the model was trained on at a time, which ``generate`` keeps to.
    """

    input_len: int | None = None

    answers = "tokens"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input_len is not None:
            positive(input_len=self.input_len)

    def forward(self, hidden: Tensor, table: Tensor) -> Tensor:
        """``(B, T, N, n_tokens)``."""
        return F.linear(self.norm(hidden), table)

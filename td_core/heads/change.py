"""The ``change`` readout: the next states of a system, as changes from its latest."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.series_readouts import Forecasting
from td_core.mixers.projection import dense
from td_core.registry import register
from td_core.transforms.channels import Window

_NARROWEST = 16


@register("readout", "change")
@dataclass(eq=False, repr=False, kw_only=True)
class ChangeReadout(Forecasting):
    """A small network at each cell, from the backbone's last token and what is known ahead.

    Args:
        fold_time: If one time patch holds the whole window, the backbone runs with no time axis.

    Attributes:
        unit: ``(F,)``: the size of each feature's usual change, in standard deviations.
    """

    fold_time: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        features, width = self.features, max(_NARROWEST, 2 * self.d_model // self.patches.cells)
        # It also reads the stream as it is, since a norm hides how large a state's values are.
        self.summary = nn.Linear(2 * self.d_model, self.patches.cells * width)
        if features.known:
            self.by_known = nn.Linear(sum(map(features.width, features.known)), width, bias=False)
        self.by_lead = (
            nn.Parameter(torch.randn(self.horizon, 1, width)) if self.horizon > 1 else None
        )
        self.out = nn.Linear(width, features.n_values * (self.n_levels + self.mean))
        for parameter in self.out.parameters():
            nn.init.normal_(parameter, std=1e-3)
        self.unit: Tensor
        self.register_buffer("unit", torch.ones(features.n_values))

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or with a last axis for the quantiles and the mean."""
        last = torch.cat([self.norm(hidden[:, -1:]), hidden[:, -1:]], -1)
        state = self.patches.to_cells(dense(last, self.summary))
        if window.known is not None:
            state = state + self.by_known(window.known[:, self.input_len :].to(state.dtype))
        state = state if self.by_lead is None else state + self.by_lead
        change = dense(state, self.out, gelu=True).unflatten(-1, (self.features.n_values, -1))
        latest, unit = window.values[:, -1:, ..., None], self.unit[:, None]
        middle = self.quantiles.index(0.5) if self.quantiles else 0
        below, point, above = change[..., : self.n_levels].tensor_split([middle, middle + 1], -1)
        if self.quantiles:
            below, above = (
                F.softplus(below).flip(-1).cumsum(-1).flip(-1),
                F.softplus(above).cumsum(-1),
            )
            point = torch.cat([point - below, point, point + above], -1)
        mean = (latest + unit * change[..., -1:])[..., 0] if self.mean else None
        return self.joined(latest + unit * point, mean)

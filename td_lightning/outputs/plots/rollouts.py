"""A run's rollout beside the truth, for data that has no map."""

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from data_modules import SeriesDataModule
from td_lightning.outputs.plots.maps import MOST_ROWS
from td_lightning.outputs.plots.pictures import Picture, short


def rollout_picture(data: SeriesDataModule, title: str, truth: Tensor, rollout: Tensor) -> Figure:
    """A row for each of a few targets, from ``(leads, N, F)``: curves, or images of lead x cell."""
    names, leads = data.info.targets[:MOST_ROWS], torch.arange(len(truth)) + 1
    figure = Picture((11, 1 + 2.8 * len(names)), layout="constrained")
    for i, row in enumerate(figure.subplots(len(names), 3, squeeze=False)):
        true, ours = truth[..., i], rollout[..., i]
        low, high = (float(x) for x in torch.cat([true[~true.isnan()], ours.flatten()]).aminmax())
        reach = float((ours - true).abs().nan_to_num().max()) or 1.0
        panels = {"truth": true, "rollout": ours, "error": ours - true}
        for axes, (what, values) in zip(row, panels.items(), strict=True):
            limits = (-reach, reach) if what == "error" else (low, high)
            if values.shape[1] == 1:
                axes.plot(leads, values, ".-")
                axes.update_datalim([(1, limit) for limit in limits])
            else:
                colours = "RdBu_r" if what == "error" else "viridis"
                mesh = axes.pcolormesh(
                    leads, range(values.shape[1]), values.T, cmap=colours, clim=limits
                )
                axes.set_ylabel(short(" x ".join(data.lattice.names), 30), parse_math=False)
                figure.colorbar(mesh, ax=axes)
            axes.set_title(f"{short(names[i], 24)}: {what}", parse_math=False, size=10)
            axes.set_xlabel("lead")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(title)
    return figure

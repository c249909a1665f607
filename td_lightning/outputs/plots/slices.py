"""Slices through volumes: the image, with the true classes and the predicted ones on top."""

from collections.abc import Sequence

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from data_modules.batching.loaders import Batch
from data_modules.reading.reader import Reader
from td_core.lattice.padding import sizes_of
from td_lightning.outputs.plots.pictures import short
from td_lightning.outputs.tables import files_of

_NAMED_CLASSES = 20


def slices_picture(
    reader: Reader, classes: Sequence[str], split: str, batch: Batch, prediction: Tensor
) -> Figure:
    """A row for each sample and axis, at the slice that has most of the foreground."""
    lattice, files = reader.lattice, files_of(reader)
    spacing = reader.info.spacing or (1.0,) * 3
    colours = colormaps["tab10" if len(classes) <= 11 else "tab20"]
    figure = Figure((8, 0.8 + 7 * len(prediction)), layout="constrained")
    rows = iter(figure.subplots(3 * len(prediction), 3, squeeze=False))
    for item, sample in enumerate(batch["index"].tolist()):
        cells = [batch["values"][item, :, 0], batch["targets"][item], prediction[item]]
        volumes = lattice.scatter(torch.stack(cells, -1).float(), torch.nan)
        size = sizes_of(~volumes[None, ..., 0].isnan())[0].tolist()
        volumes = volumes[tuple(map(slice, size))]
        seen = volumes[..., 0][~volumes[..., 0].isnan()].sort().values
        low, high = seen[[len(seen) // 200, -1 - len(seen) // 200]].tolist()
        for axis, name in enumerate(lattice.names):
            counts = (volumes[..., 1] > 0).movedim(axis, 0).flatten(1).sum(1)
            at = int(counts.argmax()) if counts.any() else size[axis] // 2
            image, *masks = volumes.select(axis, at).permute(2, 1, 0)
            across, up = (step for other, step in enumerate(spacing) if other != axis)
            look = {"origin": "lower", "aspect": up / across, "interpolation": "nearest"}
            row = next(rows)
            for axes, mask in zip(row, (None, *masks), strict=True):
                axes.imshow(image, cmap="gray", vmin=low, vmax=high, **look)
                if mask is not None:
                    shown = torch.where(
                        (mask > 0) & ~image.isnan(), (mask - 1) % colours.N, torch.nan
                    )
                    axes.imshow(shown, cmap=colours, vmin=0, vmax=colours.N, alpha=0.55, **look)
                axes.set(xticks=[], yticks=[])
            which = short(files[sample].rpartition("/")[2], 28) if files else f"sample {sample}"
            row[0].set_ylabel(f"{which}\n{name} = {at}", parse_math=False, size=9)
    for axes, title in zip(figure.axes, ("image", "truth", "prediction"), strict=False):
        axes.set_title(title, size=10)
    if len(classes) <= _NAMED_CLASSES:
        swatches = [Patch(color=colours(i)) for i in range(len(classes) - 1)]
        legend = figure.legend(swatches, [""] * len(swatches), loc="outside lower center", ncols=4)
        for text, name in zip(legend.get_texts(), classes[1:], strict=True):
            text.set(text=short(name, 20), parse_math=False)
    figure.suptitle(f"Samples of the {split} split")
    return figure

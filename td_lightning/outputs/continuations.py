"""A language model's table, printed text and picture."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules import TokenDataModule
from td_lightning.outputs.tables import cell_columns, frame_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 4


def unpadded(prompt: Tensor) -> Tensor:
    """``(steps, N)`` less the empty steps in front. One step is always left."""
    return prompt[min(int((prompt < 0).all(1).cumprod(0).sum()), len(prompt) - 1) :]


def table(data: TokenDataModule, index: Tensor, tokens: Tensor) -> pd.DataFrame:
    """``tokens`` is ``(prompts, samples, steps, N)``."""
    if data.is_text:
        prompts = data.batch("predict", index)["values"]
        rows = [
            (_text(prompt), sample, _text(continuation))
            for prompt, drawn in zip(prompts, tokens, strict=True)
            for sample, continuation in enumerate(drawn)
        ]
        return pd.DataFrame(rows, columns=["prompt", "sample", "continuation"])
    prompt, sample, step, cell = np.indices(tokens.shape).reshape(4, -1)
    cells = cell_columns(data.lattice, data.lattice.names, data.lattice.coords[cell])
    numbers = [("prompt", index.numpy()[prompt]), ("sample", sample), ("step", step)]
    return frame_of([*numbers, *cells, ("token", tokens.flatten().numpy())])


def _text(tokens: Tensor) -> str:
    """Bytes that are no UTF-8, or that would steer a terminal or break a workbook, become �."""
    valid = tokens[tokens >= 0].clamp(max=255)
    text = bytes(valid.tolist()).decode(errors="replace")
    return "".join("�" if _is_control(c) else c for c in text)


def _is_control(character: str) -> bool:
    return (character < " " and character not in "\t\n\r") or "\x7f" <= character <= "\x9f"


def preview(rows: pd.DataFrame) -> str:
    """The first few texts, each with its prompt in brackets. Ids are only written to the table."""
    if "continuation" not in rows:
        return ""
    pairs = zip(rows["prompt"][:_SHOWN], rows["continuation"][:_SHOWN], strict=True)
    return "".join(f"\n[{prompt}]{rest}\n" for prompt, rest in pairs).replace("\r", "")


def loss_picture(split: str, losses: Tensor, observed: Tensor) -> "Figure":
    """The mean of ``losses`` ``(windows, steps, N)`` at each step."""
    from td_lightning.outputs.plots.pictures import Picture

    by_step = torch.where(observed, losses, 0).sum((0, 2)) / observed.sum((0, 2))
    figure = Picture(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(by_step) + 1), by_step.numpy(), ".-", lw=1, ms=3)
    axes.set(xlabel="steps of context", ylabel="loss, nats per token")
    axes.set_title(f"Loss by place in the window, over {len(losses):,} {split} windows", loc="left")
    axes.grid(alpha=0.3)
    return figure

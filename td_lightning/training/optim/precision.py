"""Half-precision weights that leave the data in float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import HalfPrecision


class HalfWeights(HalfPrecision):
    """``bf16-true`` or ``16-true`` for the weights alone. The model casts its scaled inputs.

    Lightning's plugin also casts each batch, and makes half precision the default dtype while the
    data is read. In bfloat16, values near 300 then move in steps of 2.
    """

    def convert_input(self, data: Any) -> Any:
        return data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def forward_context(self) -> Any:
        return nullcontext()


def keep_data_in_float32(trainer: Trainer) -> None:
    """Replace Lightning's half-precision plugin, if ``trainer`` has it."""
    plugin = trainer.precision_plugin
    if type(plugin) is HalfPrecision:
        trainer.strategy.precision_plugin = HalfWeights(plugin.precision)

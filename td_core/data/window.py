"""Windows over a source's time axis, and batches of them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from td_core.checks import positive
from td_core.data.source import LatticeSource, take


class LatticeWindow(Dataset[dict[str, Tensor]]):
    """A dataset of windows: ``input_len`` steps, and the ``horizon`` steps that follow.

    An item has ``values (input_len, n_valid, F)``, ``targets (horizon, n_valid, F)`` and
    ``start``, the step of its first input.

    Args:
        source: The series.
        input_len: Steps of input.
        horizon: Steps to forecast. With 0, a window's inputs are its targets.
        stride: Steps from one window to the next.
        within: ``(start, stop)``: keep the windows whose targets all lie in these steps. Their
            inputs may reach back, so adjacent ranges share no target and waste none.
    """

    def __init__(
        self,
        source: LatticeSource,
        input_len: int,
        horizon: int = 0,
        stride: int = 1,
        within: tuple[int, int] | None = None,
    ) -> None:
        check_window(input_len, horizon, stride)
        start, stop = within or (0, len(source))
        if not 0 <= start <= stop <= len(source):
            raise ValueError(f"within={within} must be a range of the {len(source)} steps.")
        if within is None and stop < input_len + horizon:
            raise ValueError(
                f"The series has {stop} steps, and one window takes {input_len + horizon}. "
                "Lower input_len or horizon."
            )
        self.source, self.input_len, self.horizon = source, input_len, horizon
        first = max(0, start - input_len) if horizon else start
        self.starts = torch.arange(first, max(first, stop - input_len - horizon + 1), stride)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {key: value[0] for key, value in self.batch([index]).items()}

    def batch(self, indices: Sequence[int] | Tensor) -> dict[str, Tensor]:
        """What ``collate_lattice`` makes of these items, in one gather."""
        starts = self.starts[torch.as_tensor(indices)]
        steps = take(self.source, starts[:, None] + torch.arange(self.input_len + self.horizon))
        values, targets = steps.split([self.input_len, self.horizon], dim=1)
        return {"values": values, "targets": targets, "start": starts}


def check_window(input_len: int, horizon: int, stride: int) -> None:
    """Refuse sizes that describe no window."""
    positive(input_len=input_len, stride=stride)
    if isinstance(horizon, bool) or not isinstance(horizon, int) or horizon < 0:
        raise ValueError(f"horizon must be a whole number of at least 0, not {horizon!r}.")


def collate_lattice(items: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stack items into a batch. The lattice stays out of it: the model already has one."""
    if not items:
        raise ValueError("A batch needs at least one item.")
    layouts = [{key: tuple(value.shape) for key, value in item.items()} for item in items]
    for i, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"Item {i} holds {layout} and item 0 holds {layouts[0]}. The items of a batch "
                "must share one lattice and one window size."
            )
    return {key: torch.stack([item[key] for item in items]) for key in items[0]}

"""The reach of a branch that runs along several axes at once, and adds the results."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from td_core.compose.reach import Sweep


class SideBySide(Sweep):
    """A sweep along each of ``axes``. All read the same input, so nothing turns a corner."""

    def sources(self, reached: Tensor, *cells: Any, **options: Any) -> Tensor:
        """The cells that can influence one that is ``reached``, along any one of the axes."""
        found = reached.clone()
        for axis in self.axes:
            found |= Sweep.sources(replace(self, axes=(axis,)), reached, *cells, **options)
        return found

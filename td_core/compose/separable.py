"""One N-D convolution as an outer product of 1-D ones, with nothing in between."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from td_core.compose.grid import Grid
from td_core.compose.lines import Shape
from td_core.compose.reach import Sweep
from td_core.compose.scan import time_lines, time_stream
from td_core.lattice import TIME, Lattice
from td_core.ops.long_conv.ring import ring_conv


class SeparableConv(nn.Module):
    """Convolves every axis with its own kernel, reading absent cells as zero.

    Args:
        lattice: The lattice.
        d_model: The width.
        kernel: Given an axis's name, makes a linear depthwise convolution of lines ``(M, L, H)``.
            Time's also has ``step`` and ``final_state``, and a periodic axis's has ``taps``.
        two_sided: The axes whose kernels are not causal.
        output: Maps the convolution and the branch's input to the branch's output.
        integrate: Weigh the cells at the ends by how much of the grid's extent they stand for, so
            that its edges stay in place at another resolution.
    """

    takes_shape = True
    takes_padded = True

    def __init__(
        self,
        lattice: Lattice,
        d_model: int,
        kernel: Callable[[str], nn.Module],
        two_sided: Collection[str],
        output: nn.Module,
        integrate: bool = False,
    ) -> None:
        super().__init__()
        # An axis ends at its last coordinate or, if cell i lies at i / n, one cell after that.
        self.last_weights = {
            i: 0.5 if axis in lattice.labels else 1.5
            for i, axis in enumerate(lattice.names)
            if integrate and axis not in lattice.periodic
        }
        self.grid = Grid.checked(lattice, d_model, "S4ND")
        # Keyed by name, so that weights never land on another axis.
        keys = {
            axis: "along_" + axis.replace("%", "%25").replace(".", "%2E") for axis in lattice.axes
        }
        self.kernels = nn.ModuleDict({keys[axis]: kernel(axis) for axis in sorted(keys)})
        self.lattice_keys = [keys[axis] for axis in lattice.names]
        self.ring_keys = [keys[axis] for axis in lattice.periodic]
        self.time_key = keys.get(TIME)
        self.output = output
        self.sweeps = tuple(
            Sweep(
                (axis,),
                int(axis not in two_sided),
                through_absent=True,
                wraps=axis in lattice.periodic,
            )
            for axis in lattice.axes
        )
        self.cannot_step = "it convolves time both ways" if TIME in two_sided else None

    def forward(self, x: Tensor, shape: Shape | None = None, padded: bool = False) -> Tensor:
        if padded and self.last_weights:
            raise ValueError("With bandlimit, the grid's edges count, so it cannot be padded.")
        return self.finished(self._across_lattice(x, shape), x)

    def finished(self, y: Tensor, x: Tensor) -> Tensor:
        """The output for ``x``, from its convolution across the lattice."""
        if self.time_key:
            y = time_stream(self._time_kernel(time_lines(y)), x)
        return self.output(y, x)

    def prefill(self, x: Tensor, shape: Shape | None = None) -> tuple[Tensor, Tensor]:
        """``forward``, and the state from which ``step`` continues."""
        lines = time_lines(self._across_lattice(x, shape))
        y = time_stream(self._time_kernel(lines), x)
        return self.output(y, x), self._time_kernel.final_state(lines)

    def step(
        self, x_t: Tensor, state: Tensor | None, shape: Shape | None = None
    ) -> tuple[Tensor, Tensor]:
        """One time step, ``(B, n_valid, H)``."""
        y, h = self._time_kernel.step(self._across_lattice(x_t, shape).flatten(0, 1), state)
        return self.output(y.reshape(x_t.shape), x_t), h

    @property
    def _time_kernel(self) -> Any:
        assert self.time_key is not None
        return self.kernels[self.time_key]

    def _across_lattice(self, x: Tensor, shape: Shape | None) -> Tensor:
        y = self.grid.scatter(x, shape)
        if self.last_weights:
            y = y * self.cell_sizes(y, shape or self.grid.shape)
        for axis in range(len(self.lattice_keys)):
            y = self.along(y, axis)
        return self.grid.gather(y)

    def along(self, y: Tensor, axis: int) -> Tensor:
        """The dense form ``y``, convolved along the lattice's axis of this number."""
        key, dim = self.lattice_keys[axis], axis - len(self.lattice_keys) - 1
        lines = y.movedim(dim, -2)
        kernel: Any = self.kernels[key]
        y = lines.flatten(0, -3)
        y = ring_conv(y, kernel.taps(y.shape[1])) if key in self.ring_keys else kernel(y)
        return y.reshape(lines.shape).movedim(-2, dim)

    def cell_sizes(self, like: Tensor, shape: Shape) -> Tensor:
        """``(*shape, 1)``: how much of the grid's extent each cell stands for."""
        sizes = like.new_ones(*shape, 1)
        for axis, last in self.last_weights.items():
            if sizes.shape[axis] > 1:
                sizes.select(axis, 0).mul_(0.5)
                sizes.select(axis, -1).mul_(last)
        return sizes

"""A small convolution over all the axes of a lattice, at any rank."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.compose.grid import Grid
from td_core.compose.lines import Shape
from td_core.compose.reach import Sweep
from td_core.lattice import Lattice


def convolve(
    x: Tensor, weight: Tensor, strides: Sequence[int], padding: Sequence[int], groups: int
) -> Tensor:
    """As torch's convolutions, which stop at rank 3, on ``(B, channels, *shape)``."""
    if len(strides) == 1:  # Only from rank 2 on has torch kernels for channels that lie last.
        return convolve(x[:, :, None], weight[:, :, None], (1, *strides), (0, *padding), groups)[
            :, :, 0
        ]
    if len(strides) <= 3:
        return (F.conv2d if len(strides) == 2 else F.conv3d)(
            x, weight, None, tuple(strides), tuple(padding), 1, groups
        )
    x = F.pad(x, (0, 0) * (len(strides) - 1) + (padding[0],) * 2)
    length, total = x.shape[2] - weight.shape[2] + 1, x.new_zeros(())
    for tap, own in enumerate(weight.unbind(2)):
        slices = x[:, :, tap : tap + length : strides[0]].transpose(1, 2).flatten(0, 1)
        total = total + convolve(slices, own, strides[1:], padding[1:], groups)
    return total.unflatten(0, (x.shape[0], -1)).transpose(1, 2)


class GridConv(nn.Module):
    """Maps the dense form ``(..., *shape, inputs)`` to ``(..., *ceil(shape / strides), outputs)``.

    Zeros lie beyond the edges, except on a periodic axis. The kernel's axes are stored in the
    order of their names, so that the order of the lattice's does not matter.

    Args:
        taps: The kernel's odd length along each axis, by name.
        strides: By name too; 1 where it is left out.
    """

    def __init__(
        self,
        lattice: Lattice,
        inputs: int,
        outputs: int,
        taps: Mapping[str, int],
        strides: Mapping[str, int],
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.axes = sorted(lattice.names)
        self.order = [2 + self.axes.index(name) for name in lattice.names]
        self.strides, self.groups = [strides.get(name, 1) for name in lattice.names], groups
        self.wraps = [name in lattice.periodic for name in lattice.names]
        kernel = [taps[name] for name in self.axes]
        bound = (inputs // groups * math.prod(kernel)) ** -0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs // groups, *kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        lead, weight = x.shape[: -1 - len(self.order)], self.weight.permute(0, 1, *self.order)
        x, padding = x.reshape(-1, *x.shape[len(lead) :]), [n // 2 for n in weight.shape[2:]]
        for axis, wraps in enumerate(self.wraps):
            if wraps:
                size, margin, padding[axis] = x.shape[1 + axis], padding[axis], 0
                around = torch.arange(-margin, size + margin, device=x.device) % size
                x = x.index_select(1 + axis, around)
        y = convolve(x.movedim(-1, 1), weight, self.strides, padding, self.groups).movedim(1, -1)
        return y.reshape(*lead, *y.shape[1:]) + self.bias.to(y.dtype)


class LocalConv(nn.Module):
    """A branch that convolves each channel with its neighbours, within a time step."""

    takes_shape = True
    takes_padded = True
    is_mixer_layer = False

    def __init__(self, lattice: Lattice, d_model: int, taps: int) -> None:
        super().__init__()
        if not lattice.rank:
            raise ValueError("local_conv works across a lattice's axes, and there is only time.")
        self.grid = Grid.checked(lattice, d_model, "local_conv")
        sizes = dict.fromkeys(lattice.names, taps)
        self.conv = GridConv(lattice, d_model, d_model, sizes, {}, groups=d_model)
        self.sweeps = tuple(
            Sweep((axis,), 0, taps // 2, through_absent=True, wraps=axis in lattice.periodic)
            for axis in lattice.names
        )

    def forward(self, x: Tensor, shape: Shape | None = None, padded: bool = False) -> Tensor:
        return self.grid.gather(self.conv(self.grid.scatter(x, shape)))

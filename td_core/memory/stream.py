"""A residual stream with the depth memory beside it, for a loop over anyone's sublayers."""

import torch
from torch import Tensor

from td_core.ops.depth_window import Pass


class Stream:
    """Stands in for ``x`` during one forward pass. Calling a built ``DepthMemory`` makes one.

    Where a model has ``x = x + f(x)``, it writes ``stream.add(f(stream.read()))``.
    """

    def __init__(self, memory: Pass, x: Tensor, n_sublayers: int) -> None:
        self._memory: Pass | None = memory
        self._n_sublayers, self._added = n_sublayers, 0
        self._recorded = torch.is_grad_enabled()
        self._read = memory.write(x)

    def read(self) -> Tensor:
        """The next sublayer's input: the stream, plus what the memory recalls for it."""
        self._unfinished()
        return self._read

    def add(self, delta: Tensor) -> None:
        """Add a sublayer's output to the stream, and write it to the memory."""
        memory = self._unfinished()
        if torch.is_grad_enabled() != self._recorded:
            raise ValueError(
                "Gradients were switched on or off since this stream began, which would cut the "
                "memory's. Keep stream.add outside no_grad and any checkpointed function. To "
                "freeze a layer, use requires_grad_(False)."
            )
        if not isinstance(delta, Tensor) or delta.shape != self._read.shape:
            got = tuple(delta.shape) if isinstance(delta, Tensor) else f"a {type(delta).__name__}"
            raise ValueError(
                f"Sublayer {self._added} must give a tensor shaped like the stream, "
                f"{tuple(self._read.shape)}, not {got}."
            )
        self._read = memory.write(delta)
        self._added += 1
        if self._added == self._n_sublayers:
            self._memory = None  # Frees the state, unless backward needs it.

    def output(self) -> Tensor:
        """The stream after the last sublayer, plus the memory's last read."""
        if self._memory is not None:
            raise ValueError(
                f"This memory was built for {self._n_sublayers} sublayers, and only {self._added} "
                "were added. Count attention and MLP apart, and add zeros for one that is skipped."
            )
        return self._read

    def _unfinished(self) -> Pass:
        # A checkpointed function that used the stream would come back here during backward.
        if self._memory is None:
            raise ValueError(
                f"This memory was built for {self._n_sublayers} sublayers, and all have been "
                "added: the result is stream.output(). Call the memory anew in each forward pass, "
                "and keep stream.read and stream.add outside any checkpointed function."
            )
        return self._memory

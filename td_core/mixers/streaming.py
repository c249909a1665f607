"""The base of the causal mixers, which can all stream."""

from torch import Tensor, nn

State = tuple[Tensor, ...]


class CausalMixer(nn.Module):
    """Gives ``prefill`` and ``step`` to a mixer that can ``advance`` over any number of steps."""

    causal = True
    starts_from_zeros = True  # A state of zeros is the same as None.

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Continue lines ``(M, A, H)`` from ``state``; None starts them."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.advance(x, None)[0]

    def prefill(self, x: Tensor) -> tuple[Tensor, State]:
        """``forward``, and the state from which ``step`` continues."""
        return self.advance(x, None)

    def step(self, x_t: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """One more position, ``(M, H)``."""
        y, state = self.advance(x_t[:, None], state)
        return y[:, 0], state

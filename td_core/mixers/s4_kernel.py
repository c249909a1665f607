"""The state-space systems of S4 and S4D, one per channel, as kernels and as recurrences.

Discretised, both are ``h_t = d h_{t-1} + u <v, h_{t-1}> + b x_t`` and ``y_t = <c, h_t>``, where
``h`` holds one of each conjugate pair and ``<c, h> = 2 Re Σ c h``. S4D has no ``u`` and ``v``.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers import ssm_parts as parts
from td_core.mixers.ssm_parts import as_complex, as_parameter
from td_core.mixers.step_cache import Result, can_remember, remembered
from td_core.ops.common.precision import no_autocast, widen
from td_core.ops.diagonal_response import diagonal_response
from td_core.ops.diagonal_response.torch_backend import complex_powers
from td_core.ops.dispatch.backends import PORTABLE, requested_backend
from td_core.ops.long_conv import long_conv
from td_core.ops.long_conv.torch_backend import convolve, toeplitz
from td_core.ops.ssm_taps import LONGEST as LONGEST_FUSED
from td_core.ops.ssm_taps import ssm_taps

DIRECT_TERMS = 64
MOST_BRIEF_PRODUCTS = 2**18


class System(NamedTuple):
    """The discretised system; each entry is complex, (channels, modes)."""

    log_d: Tensor
    b: Tensor
    feedback: tuple[Tensor, Tensor] | None  # u and v


class SSMKernel(nn.Module):
    """A bank of ``d_model`` systems.

    Args:
        d_model: The number of channels.
        d_state: Real states per channel.
        low_rank: S4 (HiPPO-LegS as diagonal plus low rank, bilinear step) or else S4D (diagonal,
            zero-order hold).
        two_sided: Adds a second output vector, which gives the kernel's negative lags.
        step_scale: Multiplies the step size: 0.5 suits data sampled twice as finely.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int,
        low_rank: bool,
        two_sided: bool = False,
        step_scale: float = 1.0,
    ) -> None:
        super().__init__()
        positive(d_model=d_model)
        if not 0 < step_scale < math.inf:
            raise ValueError(f"step_scale must be above 0, not {step_scale}.")
        self.low_rank, self.step_scale = low_rank, step_scale
        modes = parts.n_modes(d_state)
        self.log_dt = parts.log_step_sizes(d_model)
        self.log_A_real = nn.Parameter(torch.full((d_model, modes), math.log(0.5)))
        if low_rank:
            frequencies, P, B = parts.hippo_legs(modes)
            self.P, self.B = as_parameter(P.repeat(d_model, 1)), as_parameter(B.repeat(d_model, 1))
        else:
            frequencies = math.pi * torch.arange(modes)
        self.A_imag = as_parameter(frequencies.repeat(d_model, 1))
        self.C = nn.Parameter(torch.randn(1 + two_sided, d_model, modes, 2) * math.sqrt(0.5))

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """The dynamics take no weight decay and a small learning rate."""
        return {name: parts.SSM_SETTINGS for name, _ in self.named_parameters() if name != "C"}

    def forward(self, x: Tensor) -> Tensor:
        """Convolve lines ``(M, L, d_model)`` with the kernel."""
        length = x.shape[1]
        if not self.is_brief(x):
            return long_conv(x, self.taps(length))
        # (t, s, channel), so that the product runs along whole rows.
        matrices = self._remembered(
            length, lambda: toeplitz(self.taps(length), length).permute(1, 2, 0).contiguous()
        )
        return (matrices * x[:, None]).sum(2).to(x.dtype)

    def is_brief(self, x: Tensor) -> bool:
        """Whether convolving ``x`` is mostly fixed cost, as in one step of a stream."""
        if not can_remember() or not x.is_cpu or requested_backend() != "auto":
            return False
        return 0 < x.numel() * x.shape[1] <= MOST_BRIEF_PRODUCTS

    def taps(self, length: int) -> Tensor:
        """``(d_model, length)`` from lag 0, or if two-sided ``(d_model, 2 length - 1)``."""
        sides = self._sides(length)
        if len(sides) == 1:
            return sides.squeeze(0)
        return torch.cat([sides[1, :, :-1].flip(-1), sides[0]], -1)

    def _sides(self, length: int) -> Tensor:
        """The response through each output vector, ``(sides, d_model, length)``."""
        if torch.is_grad_enabled() and length <= LONGEST_FUSED:
            log_dt: Tensor = self.log_dt
            if self.step_scale != 1:
                log_dt = widen(log_dt) + math.log(self.step_scale)
            inputs = [widen(self.C), log_dt, self.log_A_real, self.A_imag]
            inputs += [self.P, self.B] if self.low_rank else []
            if (backend := ssm_taps.select(*inputs)) not in PORTABLE:
                return ssm_taps.run(backend, *inputs, length)
        with no_autocast(self.C):
            system, C = self._system(length), as_complex(self.C)
            return _impulse_response(system, C.to(system.b.dtype), length).to(C.real.dtype)

    def final_state(self, x: Tensor) -> Tensor:
        """The state ``(M, d_model, modes, 2)`` after lines ``x``, without visiting the others."""
        x, length = widen(x), x.shape[1]
        with no_autocast(x):
            system = self._system(length)
            powers = complex_powers(system.log_d, torch.arange(length - 1, -1, -1, device=x.device))

            def decayed_sum(signal: Tensor) -> Tensor:
                return torch.einsum("mle,enl->men", signal.to(powers.dtype), powers)

            h = system.b * decayed_sum(x)
            if system.feedback is not None:
                u, v = system.feedback
                taps = _impulse_response(system, v[None], length)[0]
                fed_back = long_conv(x.to(taps.dtype), taps)
                h = h + u * decayed_sum(F.pad(fed_back[:, :-1], (0, 0, 1, 0)))
        return torch.view_as_real(h).to(x.dtype)

    def step(self, x_t: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One position ``(M, d_model)`` of the causal side, by the recurrence."""
        d, b, c, feedback = self._remembered("step", self._recurrence)
        h = (b * widen(x_t)[..., None, None]).contiguous()
        if state is not None:  # In place, as the state is by far the largest tensor of a step.
            before = state.to(h.dtype).contiguous()
            torch.view_as_complex(h).addcmul_(d, torch.view_as_complex(before))
            if feedback is not None:
                h.addcmul_(feedback[0], _read(feedback[1], before)[..., None, None])
        return _read(c, h).to(x_t.dtype), h

    def unevenly(self, x: Tensor, gaps: Tensor) -> Tensor:
        """The causal side for lines whose steps are ``gaps`` (M, L) times as long as usual."""
        with no_autocast(x):
            c, ys = as_complex(self.C[0]), []
            h = c.new_zeros(())
            for x_t, gap in zip(widen(x).unbind(1), gaps.unbind(1), strict=True):
                log_d, b, feedback = self._system(gaps=gap[:, None, None])
                fed_back = 0 if feedback is None else feedback[0] * _inner(feedback[1], h)
                h = log_d.exp() * h + fed_back + b * x_t[..., None]
                ys.append(_inner(c, h)[..., 0])
        return torch.stack(ys, 1).to(x.dtype)

    def _recurrence(self) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor] | None]:
        """``d``, ``b``, ``c`` and ``(u, v)``, in the forms that ``step`` multiplies."""
        log_d, b, feedback = self._system()
        if feedback is not None:
            feedback = torch.view_as_real(feedback[0]), _as_reader(feedback[1])
        return log_d.exp(), torch.view_as_real(b), _as_reader(as_complex(self.C[0])), feedback

    def _remembered(self, what: Hashable, compute: Callable[[], Result]) -> Result:
        weights = [self.log_dt, self.log_A_real, self.A_imag, self.C]
        weights += [self.P, self.B] if self.low_rank else []
        return remembered(self, weights, (what, self.step_scale), compute)

    def _system(self, length: int = 1, gaps: Tensor | float = 1.0) -> System:
        # S4's feedback amplifies the rounding of high powers. Apple's GPUs have no float64.
        precise = self.low_rank and length > DIRECT_TERMS and not self.C.is_mps
        wide = Tensor.double if precise else widen
        dt = wide(self.log_dt).exp()[:, None] * (self.step_scale * gaps)
        A = torch.complex(-wide(self.log_A_real).exp(), wide(self.A_imag))
        if not self.low_rank:
            return System(dt * A, torch.expm1(dt * A) / A, None)
        # The bilinear step is 2 (I - dt A / 2)⁻¹ - I, and Woodbury's identity gives that inverse.
        P, B = as_complex(wide(self.P)), as_complex(wide(self.B))
        R = 1 / (1 - dt / 2 * A)
        v = torch.complex(P.real, -P.imag) * R
        u = -dt * R * P / (1 + dt / 2 * _inner(v, P))
        b = dt * (R * B + u / 2 * _inner(v, B))
        return System(2 * torch.atanh(dt / 2 * A), b, (u, v))


def _inner(c: Tensor, h: Tensor) -> Tensor:
    return 2 * (c * h).real.sum(-1, keepdim=True)


def _as_reader(c: Tensor) -> Tensor:
    return 2 * torch.stack([c.real, -c.imag], -1).flatten(1)[:, None]


def _read(reader: Tensor, pairs: Tensor) -> Tensor:
    """``<c, h>`` for states ``(M, channels, modes, 2)``, in real arithmetic."""
    with no_autocast(pairs):
        return torch.bmm(reader.to(pairs.dtype), pairs.flatten(2).permute(1, 2, 0))[:, 0].T


def _diagonal_response(log_d: Tensor, weights: Tensor, length: int) -> Tensor:
    """``<weights, d^l>`` for ``l < length``: (K, channels, modes) to (K, channels, length)."""
    return diagonal_response(torch.view_as_real(weights), torch.view_as_real(log_d), length)


def _impulse_response(system: System, c: Tensor, length: int) -> Tensor:
    """``<c, Ā^l b>`` for ``l < length``: (K, channels, modes) to (K, channels, length).

    As power series in z, with ``k_xy = Σ <x, d^l y> z^l``, it is
    ``k_cb + z k_cu k_vb / (1 - z k_vu)``. Truncating a series changes no earlier term, so the taps
    do not depend on ``length``.
    """
    if system.feedback is None:
        return _diagonal_response(system.log_d, c * system.b, length)
    u, v = system.feedback
    rows = torch.cat([c, v[None]])
    k_b, k_u = _diagonal_response(
        system.log_d, torch.cat([rows * system.b, rows * u]), length
    ).chunk(2)
    delayed = F.pad(k_u[..., :-1], (1, 0))
    denominator = F.pad(-k_u[-1, :, :-1], (1, 0), value=1.0)
    return k_b[:-1] + convolve(delayed[:-1], _divide(k_b[-1], denominator), length)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient of power series whose denominator starts with 1."""
    length = numerator.shape[-1]
    if length <= DIRECT_TERMS:
        matrix = toeplitz(denominator, length)
        return torch.linalg.solve_triangular(matrix, numerator[..., None], upper=False)[..., 0]
    one = F.pad(torch.ones_like(denominator[:, :1]), (0, DIRECT_TERMS - 1))
    inverse = _divide(one, denominator[:, :DIRECT_TERMS])
    while (known := inverse.shape[-1]) < length:  # Newton's iteration doubles the known terms.
        residue = convolve(denominator[:, : 2 * known], inverse, 2 * known)[:, known:]
        inverse = torch.cat([inverse, -convolve(inverse, residue, known)], -1)
    return convolve(numerator, inverse[:, :length], length)

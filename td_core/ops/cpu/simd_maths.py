"""Elementary functions of a ``simd.Vector``, good to a few units of float32's last place."""

import math
from typing import Any

from td_core.ops.cpu.kernels import helper
from td_core.ops.cpu.simd import if_less, power_of_two, rint

LOG2_E = math.log2(math.e)
# 2^f on [-1/2, 1/2], with the least relative error among polynomials that are exact at 0.
_EXP2 = 1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151277, 0.00132647273
_NORMAL_PEAK = 1 / math.sqrt(math.tau)
# 2π in two parts; the first has so few bits that its multiples are exact.
_TAU_HIGH = 6.28125
_TAU_LOW = math.tau - _TAU_HIGH


@helper
def exp2_negative(x: Any) -> Any:
    """``2^x`` for ``x`` of at most 0."""
    return power_of_two(x, _EXP2)


@helper
def exp(x: Any) -> Any:
    """``e^x``, which stops growing near float32's largest value."""
    x = x * LOG2_E
    return exp2_negative(if_less(126.0, x, 126.0, x))


@helper
def sigmoid(x: Any) -> Any:
    x = x * -LOG2_E
    return 1 / (1 + exp2_negative(if_less(126.0, x, 126.0, x)))


@helper
def gelu_with_slope(x: Any) -> tuple[Any, Any]:
    """``x Φ(x)``, with the normal tail from Abramowitz and Stegun's formula 26.2.17."""
    density = exp2_negative(x * x * (-LOG2_E / 2)) * _NORMAL_PEAK
    t = 1 / (1 + 0.2316419 * if_less(x, 0.0, -x, x))
    tail = -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    tail = density * t * (0.319381530 + t * tail)
    share = if_less(x, 0.0, tail, 1 - tail)
    return x * share, share + x * density


@helper
def silu_with_slope(x: Any) -> tuple[Any, Any]:
    s = sigmoid(x)
    value = x * s
    return value, value + (s - value * s)


@helper
def softplus(x: Any) -> Any:
    """``max(x, 0) + log(1 + u)`` for ``u = e^-|x|``; the logarithm is ``2 atanh(u / (2 + u))``."""
    u = exp2_negative(if_less(x, 0.0, x, -x) * LOG2_E)
    s = u / (2 + u)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return if_less(x, 0.0, 0.0, x) + s * series


@helper
def sin_cos(x: Any) -> tuple[Any, Any]:
    """From the Taylor series of half the angle, reduced to [-π/2, π/2]."""
    turns = rint(x * (1 / math.tau))
    h = (x - turns * _TAU_HIGH - turns * _TAU_LOW) * 0.5
    q = h * h
    s = 1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800)))
    s = h + h * q * (-1 / 6 + q * s)
    c = 1 / 24 + q * (-1 / 720 + q * (1 / 40320 + q * (-1 / 3628800 + q * (1 / 479001600))))
    c = 1 + q * (-0.5 + q * c)
    return 2 * s * c, (c - s) * (c + s)

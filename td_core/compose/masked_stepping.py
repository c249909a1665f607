"""Stepping a mixer along lines that have gaps, so that it answers as in a masked full pass."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from td_core.compose.contract import takes_mask


class Waiting(NamedTuple):
    """A mixer's state, of which only the lines that have ``started`` mean anything."""

    state: Any
    started: Tensor


def step(
    mixer: Any, x_t: Tensor, state: Any, present: Tensor | None, skip: bool
) -> tuple[Tensor, Any]:
    """``mixer.step`` on ``x_t`` (M, H), which is zero wherever ``present`` (M,) is false."""
    if present is not None and takes_mask(mixer):
        require_keywords(mixer, "step", "mask", "skip")
        return mixer.step(x_t, state, mask=present, skip=skip)
    if not isinstance(state, Waiting) and (present is None or not skip):
        return mixer.step(x_t, state)
    if present is None:
        present = x_t.new_ones(len(x_t), dtype=torch.bool)
    before, started = state if isinstance(state, Waiting) else (state, None)
    y, after = mixer.step(x_t, before)
    if before is None:
        return y, _begun(mixer, after, present)
    if started is None:
        return y, _select(mixer, present, after, before)
    first_y, first = mixer.step(x_t, None)
    after = _select(mixer, present, _select(mixer, started, after, first), before)
    return torch.where(started[:, None], y, first_y), Waiting(after, started | present)


def prefill(mixer: Any, lines: Tensor, present: Tensor | None, skip: bool) -> tuple[Tensor, Any]:
    """``mixer.prefill`` on ``lines`` (M, A, H), which are zero wherever ``present`` is false."""
    if present is not None and takes_mask(mixer):
        require_keywords(mixer, "prefill", "mask", "skip")
        return mixer.prefill(lines, mask=present, skip=skip)
    if present is None or not skip:
        return mixer.prefill(lines)
    # A state is that of a line's last position, so each length of line takes its own call.
    index = torch.argsort(~present, dim=1, stable=True)[..., None].expand_as(lines)
    closed = lines.gather(1, index)
    lengths, order = present.sum(1).clamp(min=1).sort(stable=True)
    counts = Counter(lengths.tolist())
    y, states = torch.zeros_like(lines), []
    for length, alike in zip(counts, order.split(list(counts.values())), strict=True):
        part, state = mixer.prefill(closed[alike, :length])
        y[alike, :length] = part.to(y.dtype)
        states.append(state)
    back = order.argsort()
    state = _combine(mixer, lambda *parts: torch.cat(parts)[back], states, [*counts.values()])
    return torch.zeros_like(y).scatter(1, index, y), _begun(mixer, state, present.any(1))


def require_keywords(part: nn.Module, method: str, *names: str) -> None:
    """Refuse a mixer or branch that takes a mask in ``forward``, but not in ``method``."""
    kind: type = type(part)
    if not _accepts(kind, method, names):
        raise ValueError(
            f"{type(part).__name__} declares `takes_mask = True`, so to step with a mask its "
            f"{method} must take {' and '.join(f'{name}=' for name in names)}."
        )


@cache
def _accepts(kind: type, method: str, names: tuple[str, ...]) -> bool:
    parameters = inspect.signature(getattr(kind, method)).parameters
    return set(names) <= set(parameters) or any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )


def _begun(mixer: nn.Module, state: Any, started: Tensor) -> Any:
    """``state`` for the lines that have ``started``, and no state yet for the others."""
    state = _combine(mixer, lambda part: _where(started, part, None), [state], [len(started)])
    return state if getattr(mixer, "starts_from_zeros", False) else Waiting(state, started)


def _select(mixer: nn.Module, lines: Tensor, chosen: Any, other: Any) -> Any:
    return _combine(mixer, lambda a, b: _where(lines, a, b), [chosen, other], [len(lines)] * 2)


def _where(lines: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    other = chosen.new_zeros(()) if other is None else other
    return torch.where(lines.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _combine(
    mixer: nn.Module, join: Callable[..., Tensor], states: Sequence[Any], n_lines: Sequence[int]
) -> Any:
    """One state from several, by ``join`` on the tensors that stand in the same place."""
    if states[0] is None:
        return None
    if isinstance(states[0], tuple | list):
        return tuple(_combine(mixer, join, parts, n_lines) for parts in zip(*states, strict=True))
    for part, count in zip(states, n_lines, strict=True):
        if not isinstance(part, Tensor) or part.shape != (count, *states[0].shape[1:]):
            got = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)
            raise ValueError(
                f"To skip masked steps, {type(mixer).__name__}'s state must be tensors of a fixed "
                f"size whose first axis is the lines, but for {count} lines it has {got}. "
                "Use absent='zero', or let the mixer take the mask itself."
            )
    return join(*states)

"""Made-up series of what people do: by the hour, by the day, and in an economy."""

import numpy as np

from data_modules.sources.synthetic import signals
from data_modules.sources.synthetic.calendar import Calendar
from data_modules.sources.synthetic.sampler import Array, Sampler


def daily_life(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Traffic, calls or load within the day, with workdays, weekends, holidays and closed hours."""
    day, calm = calendar.per_day, draw.scale(0.12, 1.6)
    rests = calendar.holiday & draw.chance(0.75)
    kind = np.where(rests, np.where(draw.chance(0.7), 6, 5), calendar.weekday)
    jitter = draw.sometimes(
        0.4, lambda: draw.wander(day * draw.scale(0.3, 10)) * draw.scale(0.002, 0.02)
    )
    place = kind * day + (calendar.time % day + jitter * day).clip(0, day - 1)
    week, below = _week(draw, day), np.broadcast_to(place, (*draw.series, draw.steps)).astype(int)
    early, late = (np.take_along_axis(week, (below + i).clip(max=7 * day - 1), -1) for i in (0, 1))
    activity = early + (late - early) * (place - below)

    days = calendar.day - calendar.day[..., :1]
    n_days = int(days.max()) + 1
    odd = (
        draw.events(draw.scale(0.005, 0.1), n_days)
        * (draw.noise(n_days) - 0.5)
        * draw.scale(0.1, 0.7)
    )
    by_day = draw.wander(draw.scale(0.2, 8), n_days) * draw.scale(0.02, 0.15) * calm + odd
    within = draw.smooth(day * draw.scale(0.02, 0.4)) * draw.scale(0.02, 0.2)
    within = within + signals.noise(draw, 1) * draw.scale(0.01, 0.15)
    slow = draw.wander(day * draw.scale(3, 100)) * draw.scale(0.02, 0.3)
    slow = slow + draw.sometimes(
        0.15, lambda: draw.regimes(1 / day / draw.scale(5, 60)) * draw.scale(0.03, 0.5)
    )
    driven = _bounded(effect * 0.07 * calm)
    swing = np.take_along_axis(by_day, days, -1) + within * calm + _bursts(draw, day / 12, 0.2)

    base = draw.scale(0.005, 5) * draw.chance(0.85)
    drift = draw.smooth(day * draw.scale(0.05, 5)) * draw.scale(0.01, 0.3) * calm
    drift = drift + draw.own() * draw.scale(0.002, 0.08) * calm
    whole = draw.chance(0.5)  # whether the base load follows the level too
    base = base * np.exp(drift / (1 + base) + (slow + driven) * whole / (1 + base / 2))
    y = base + activity * np.exp((swing + slow + driven).clip(-8, 5))
    return _counted(draw, y, 0.4, 0.5, 3000)


def _week(draw: Sampler, day: int) -> Array:
    """Seven days of activity from 0 to about 1, each beginning in the small hours."""
    hour = (np.arange(day) + 0.5) / day

    def one_day() -> Array:
        edge = draw.scale(0.002, 0.06)
        opens, closes = draw.uniform(0.08, 0.35), draw.uniform(0.55, 0.95)
        plateau = (
            (1 + np.tanh((hour - opens) / edge))
            * (1 + np.tanh((closes - hour) / (edge * draw.scale(0.5, 3))))
            / 4
        )
        peaks = sum(
            np.exp(-0.5 * ((hour - draw.uniform(low, high)) / draw.scale(0.02, 0.16)) ** 2)
            * draw.uniform() ** 1.5
            for low, high in ((0.12, 0.35), (0.3, 0.6), (0.5, 0.88))
        )
        shape = plateau * draw.scale(0.08, 1.5) + peaks * np.where(draw.chance(0.35), plateau, 1)
        shape = shape * np.exp(draw.noise(day) * draw.scale(0.005, 0.15))
        shape = shape / (shape.max(-1, keepdims=True) + 1e-9)
        return np.where(draw.chance(0.3) & (plateau < 0.1), 0, shape)

    work, rest, evening = one_day(), one_day(), one_day()
    differs = draw.chance(0.8)
    rest = work + (rest - work) * draw.uniform(0, 1.4).clip(max=1) * differs
    size = np.where(differs, draw.uniform(-0.25, 1.3).clip(0), 1)
    saturday = np.where(draw.chance(0.3), (size + draw.uniform(0.5, 1.5)) / 2, size)
    late = evening * hour**2 * draw.scale(0.02, 0.8) * differs
    days = [
        *[work] * 4,
        work + late * (work > 0),
        (rest + late * (rest > 0)) * saturday,
        rest * size,
    ]
    own = draw.scale(0.01, 0.2) * differs
    own_shapes = signals.pattern_of(draw, 7 * day, draw.uniform(0.4, 0.8))
    days = [each * np.exp(own * draw.noise(1)) for each in days]
    return np.concatenate(days, -1) * np.exp(0.6 * own * own_shapes)


def demand(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Sales, visits or cases by the day, week or month, with terms, holidays and fads."""
    year, size = calendar.per_year, draw.scale(0.015, 0.4)
    errors = signals.noise(draw, 1) + draw.wander(draw.scale(1, 30)) * draw.scale(0.1, 1.2)
    slow = draw.wander(year * draw.scale(0.1, 20)) * draw.scale(0.02, 0.6)
    slow = slow + draw.sometimes(
        0.25, lambda: draw.regimes(1 / year / draw.scale(0.2, 5)) * draw.scale(0.05, 0.7)
    )
    growth = (
        (draw.noise(1) + draw.wander(year * draw.scale(0.3, 5)))
        * draw.scale(0.01, 0.4)
        * draw.chance(0.6)
    )
    slow = slow + _within(np.cumsum(growth, -1) / year, 4)
    # Where a calendar rules, as in schools and tourism, each year is much like the last.
    ruled = draw.chance(0.3)
    slow, errors = slow * np.where(ruled, 0.4, 1), errors * np.where(ruled, 0.6, 1)
    log = slow + _yearly(draw, calendar, ruled) + _bursts(draw, 1, 0.25) + _bounded(effect * size)
    week: Array = np.ones(1)
    if calendar.per_day:
        week = _weekdays(draw, calendar)
        month = np.cos(2 * np.pi * (12 * calendar.turn + draw.uniform())) ** 2 * draw.scale(
            0.02, 0.4
        )
        log = log + draw.sometimes(0.1, lambda: month**1.5)
    y = week * np.exp((log + errors * size).clip(-12, 8))
    return _counted(draw, y, 0.6, 0.03, 500)


def _weekdays(draw: Sampler, calendar: Calendar) -> Array:
    """A factor for each day of the week, which drifts. A holiday may be like a Sunday."""
    days = calendar.per_week
    weekend = (np.arange(days) >= 5) * (draw.noise(1, shared=3) - 0.4) * draw.scale(0.1, 1.2)
    log = weekend * draw.chance(0.7) + signals.pattern_of(draw, days, draw.uniform()) * draw.scale(
        0.01, 0.35
    )
    rests = calendar.holiday & draw.chance(0.5)
    day = np.broadcast_to(np.where(rests, days - 1, calendar.weekday), (*draw.series, draw.steps))
    strength = 1 + draw.wander(draw.scale(30, 1000)) * draw.scale(0.02, 0.4)
    is_open = ~(draw.events(0.2, days) & draw.chance(0.1))
    return np.exp(np.take_along_axis(log, day, -1) * strength) * np.take_along_axis(
        is_open, day, -1
    )


def _yearly(draw: Sampler, calendar: Calendar, ruled: Array) -> Array:
    """The logarithm of a year's pattern: smooth, with terms, outbreaks and days that stand out."""
    year = calendar.per_year
    slots = round(year)
    late = draw.wander(year * draw.scale(0.5, 3)) * draw.scale(0.003, 0.06)
    turn = 2 * np.pi * (calendar.turn + late + draw.uniform())
    wave = np.cos(turn) + np.cos(2 * turn + 6 * draw.uniform()) * draw.uniform(0, 0.5)
    peak = np.exp((np.cos(turn) - 1) * draw.scale(1, 12)) * draw.scale(0.2, 3)
    peak = peak * np.exp(draw.wander(year * draw.scale(0.3, 1.5)) * draw.uniform(0.1, 0.4))
    smooth = np.where(draw.chance(0.18), peak, wave * draw.scale(0.02, 0.5) * draw.chance(0.7))
    shape = signals.pattern_of(draw, slots, draw.uniform(0.3, 0.85)) * draw.scale(0.02, 0.45)
    terms = np.tanh(4 * signals.pattern_of(draw, slots, draw.uniform(0.4, 0.65)) + 2) * draw.scale(
        0.03, 0.4
    )
    shape = shape * (draw.chance(0.65) | ruled) + terms * draw.chance(0.25 + 0.3 * ruled)
    special = calendar.table(draw, draw.scale(0.7, 8)) * (
        draw.noise(slots, shared=3) + draw.uniform(-1, 1)
    )
    run_up = np.exp(-365 / year / draw.scale(0.3, 12))
    special = (
        draw.lingering(special[..., ::-1], run_up)[..., ::-1]
        * draw.scale(0.05, 0.9)
        * draw.chance(0.5)
    )
    table = shape + special
    dated = np.where(draw.chance(0.5), calendar.by_date(table), calendar.by_weekday(table))
    holiday = (
        calendar.holiday
        * (draw.noise(1, shared=3) - 0.3)
        * draw.scale(0.05, 0.8)
        * draw.chance(0.4)
    )
    return smooth + (dated + holiday) * (1 + 0.2 * draw.wander(year * draw.scale(0.02, 3)))


def economy(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Jobs, output, prices or people: growth that persists, slumps, and a season that evolves."""
    year, pace = calendar.per_year, draw.scale(0.25, 3)
    usual = (0.6 + draw.noise(1)) * draw.scale(0.005, 0.05) * draw.chance(0.85)
    growth = usual + draw.wander(year * draw.scale(1, 40)) * draw.scale(0.004, 0.04) * draw.chance(
        0.75
    )
    cycle = draw.smooth(year * draw.scale(0.15, 1.5)) * draw.scale(0.004, 0.04) * draw.chance(0.65)
    eras = draw.sometimes(
        0.35, lambda: draw.regimes(1 / year / draw.scale(2, 25)) * draw.scale(0.005, 0.06)
    )
    falls = (
        draw.events(1 / year / draw.scale(5, 30))
        * np.exp(0.6 * draw.noise())
        * draw.scale(0.01, 0.15)
    )
    kept = np.exp(-1 / year / draw.scale(0.1, 1))
    falls = draw.lingering(falls * draw.chance(0.4), kept) * (1 - kept)
    slumps = draw.lingering(falls, np.exp(-1 / year / draw.scale(1, 50)))
    wild = np.exp(draw.wander(year * draw.scale(0.3, 10)) * draw.uniform(0, 0.6))
    shocks = draw.lingering(draw.heavy() * wild, draw.uniform(-0.1, 0.6) * draw.chance(0.6))
    size = draw.scale(0.002, 0.07) * pace / np.sqrt(year)
    jumps = draw.sometimes(
        0.25, lambda: draw.events(draw.scale(0.003, 0.03)) * draw.noise() * draw.scale(2, 12)
    )
    memory = np.exp(-1 / year / draw.scale(0.7, 500))
    walk = draw.lingering((shocks + jumps) * size + cycle * pace / year, memory)
    change = draw.sometimes(
        0.15,
        lambda: (
            np.tanh((draw.time / draw.steps - draw.uniform(0, 1.2)) * draw.scale(2, 12))
            * draw.noise(1)
            * 0.6
        ),
    )
    log = _within(np.cumsum((growth + eras) * pace, -1) / year, 7) + walk - slumps + change
    errors = draw.scale(0.03, 1) * size * np.where(draw.chance(0.35), 6, 1)
    log = log + signals.noise(draw, 1) * errors + _bounded(effect * np.maximum(size, errors))
    if calendar.season > 1:
        strength = draw.scale(0.003, 0.3) * draw.chance(0.8) * (0.1 if calendar.per_day else 1)
        log = log + signals.pattern(draw, calendar.season, 1, draw.scale(0.1, 0.7)) * strength
    log = (log - log.mean(-1, keepdims=True)).clip(-10, 10)
    straight = log - log.min(-1, keepdims=True) * draw.uniform(0.5, 1.5) + draw.scale(0.01, 2)
    return _counted(draw, np.where(draw.chance(0.7), np.exp(log), straight), 0.15, 5, 3000)


def timetable(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Counts that repeat exactly, but for a new plan now and then, holidays and cancellations."""
    period = calendar.per_day * calendar.per_week or max(calendar.season, 2)
    slot = np.broadcast_to(calendar.time % period, (*draw.series, draw.steps))
    plans = np.cumsum(draw.events(draw.scale(0.02, 0.4) / period), -1)
    size = draw.scale(0.3, 20)
    usual = np.take_along_axis(signals.pattern_of(draw, period, draw.uniform()), slot, -1)
    revised = np.take_along_axis(draw.noise(16 * period), plans % 16 * period + slot, -1)
    level = np.take_along_axis(np.cumsum(draw.noise(64), -1), plans % 64, -1)
    change = level * draw.scale(0.05, 0.7) + revised * draw.scale(0.03, 0.5)
    planned = size * (1 + usual * draw.scale(0.03, 0.6) + 0.03 * effect) + change * np.sqrt(size)
    lost = calendar.holiday * draw.uniform(0, 0.8) * draw.chance(0.6)
    odd = draw.events(draw.scale(0.003, 0.08)) * draw.uniform(0.05, 0.8) + draw.scale(1e-4, 0.04)
    kept = (1 - lost - odd * draw.chance(0.6)).clip(0, 1)
    return draw.random.binomial(np.round(planned).clip(0, 1e4).astype(int), kept) * 1.0


def _bursts(draw: Sampler, duration: float, share: float) -> Array:
    """The logarithm of sudden attention that fades, as after news."""

    def bursts() -> Array:
        sizes = draw.events(draw.scale(0.002, 0.04) / max(duration, 1)) * np.exp(draw.noise())
        return np.log1p(
            draw.lingering(sizes, np.exp(-1 / duration / draw.scale(0.3, 6))) * draw.scale(0.3, 5)
        )

    return draw.sometimes(share, bursts)


def _bounded(log: Array) -> Array:
    return 2.5 * np.tanh(log / 2.5)


def _within(log: Array, span: float) -> Array:
    """``log``, made flatter if it ranges over more than ``span``."""
    return log / np.maximum(np.ptp(log, axis=-1, keepdims=True) / span, 1)


def _counted(draw: Sampler, y: Array, share: float, least: float, most: float) -> Array:
    """``y``, or in a ``share`` of the series counts that follow it, with a mean in this range."""
    rate = y.clip(0) / (np.abs(y).mean(-1, keepdims=True) + 1e-9) * draw.scale(least, most)
    count = draw.sometimes(
        share, lambda: signals.counts(draw, rate * np.exp(0.7 * draw.own(1))) + 1
    )
    return np.where(count > 0, count - 1, y)

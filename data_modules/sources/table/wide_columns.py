"""Names of columns that stand for a part of the time, or that carry a label."""

import calendar
import re
from collections.abc import Iterable, Mapping, Sequence

from data_modules.sources.table.options import Options, flow_list

_MONTHS = {"sept": 9} | {
    spelling.lower(): n
    for n in range(1, 13)
    for spelling in (calendar.month_name[n], calendar.month_abbr[n], f"m{n}", f"m{n:02}")
}
_QUARTERS = {
    spelling: n
    for n, nth in enumerate(("1st", "2nd", "3rd", "4th"), 1)
    for spelling in (f"q{n}", f"q0{n}", f"{n}q", f"qtr{n}", f"quarter{n}", f"{nth}quarter")
}
_PER_YEAR = {"month": _MONTHS, "quarter": _QUARTERS}


def period_columns(name: str, cells: Sequence[str], time: str) -> dict[str, str]:
    """The ``cells`` that are months, or quarters if ``time`` is so named, or else numbers.

    Args:
        cells: The names of the columns that have no other role.
        time: The time column that the table lacks, whose value each of these columns gives.

    Returns:
        Each such cell's number, as text.
    """
    words = set(re.split(r"[\W_]+", time.lower()))
    kind = "quarter" if words & {"quarter", "qtr"} else "month"
    if words & {"year", "week", "wk", "day", "hour"} or not (found := _spelt(cells, kind)):
        # One with a flag, as in 2024*, is then refused as a time and not passed over.
        return {cell: cell for cell in cells if re.fullmatch(r"\d{1,4}\D{0,4}", cell)}
    numbers, n = list(found.values()), max(_PER_YEAR[kind].values())
    others = [cell for cell in cells if cell and cell not in found]
    if others and (absent := sorted(set(range(1, n + 1)) - set(numbers))):
        raise ValueError(
            f"{name} has a column per {kind}, but none for {kind} {absent[0]}. If that is one of "
            f"{flow_list(others[:12])}, spell it like {next(iter(found))!r}. If not, remove those."
        )
    wrapped = [(number - numbers[0]) % n for number in numbers]
    if numbers != sorted(numbers) and wrapped == sorted(wrapped) and len(numbers) > 2:
        raise ValueError(
            f"{name} has {kind}s from {next(iter(found))!r} to {list(found)[-1]!r}, so a row spans "
            "two years, and its number may be that of either. Give each calendar year a row."
        )
    return {cell: str(number) for cell, number in found.items()}


def period_hint(cells: Sequence[str]) -> str:
    """For a message about an absent column: how to read a column per month or quarter, if any."""
    for kind in _PER_YEAR:
        if len(_spelt(cells, kind)) > 2:
            year = next((c for c in cells if re.search("(?i)year|yr|yy", c)), "year")
            return (
                f" It has a column per {kind}. To read those as one series, set "
                f"`time: {flow_list([year, kind])}`, and any new name as the one target."
            )
    return ""


def labelled(column: str, labels: Mapping[str, str]) -> str:
    """One name for a column and the labels or time that its header gives it."""
    return column + "".join(f" [{key}={label}]" for key, label in labels.items())


def labelled_columns(
    header: Sequence[str], options: Options
) -> dict[str, tuple[str, dict[str, str]]]:
    """The inverse of ``labelled``, for the names that it made."""
    keys = [
        key
        for key in options.axes + options.time
        if key not in header and any(f" [{key}=" in cell for cell in header)
    ]
    pattern = re.compile("(?s)(.*?)" + "".join(rf" \[{re.escape(key)}=(.*)\]" for key in keys))
    return {
        cell: (found[1], dict(zip(keys, found.groups()[1:], strict=True)))
        for cell in header
        if keys and (found := pattern.fullmatch(cell))
    }


def _spelt(cells: Iterable[str], kind: str) -> dict[str, int]:
    words = {cell: re.sub(r"[\s._]", "", cell.lower()) for cell in cells}
    return {cell: _PER_YEAR[kind][word] for cell, word in words.items() if word in _PER_YEAR[kind]}

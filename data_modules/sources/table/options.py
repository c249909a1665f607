"""What the user said about a table, checked before any file is opened."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from data_modules.gaps import MISSING_ROWS, UNOBSERVED
from data_modules.timelines.holidays import check_region
from data_modules.timelines.inference import Hints
from data_modules.timelines.timeline import Trained
from data_modules.timelines.units import UNIX, WEEKS, parse_step, ticks_of
from data_modules.timelines.zones import check_zone
from td_core.checks import one_of
from td_core.lattice import TIME

# The size limits. Reading holds the fields in memory; scaling and scoring pass over the values.
MAX_FIELDS = 500_000_000  # rows x columns read
MAX_VALUES = 4_000_000_000  # steps x valid cells x features
MAX_WORDS = 10_000  # in one text covariate


@dataclass(frozen=True, kw_only=True)
class Options:
    """``TableSource``'s arguments, less the path. No ``targets`` means every other column."""

    axes: tuple[str, ...]
    time: tuple[str, ...]
    targets: tuple[str, ...]
    covariates: tuple[str, ...]
    known_covariates: tuple[str, ...]
    static_covariates: tuple[str, ...]
    targets_axis: str | None
    missing_rows: str | None
    duplicates: str
    order: Mapping[str, tuple[str, ...]]
    step: str | int | None
    date_format: str | None
    decimal: str | None
    encoding: str
    sheet: str | None
    exclude: Mapping[str, tuple[str, ...]]
    blank_label: str | None
    missing_marks: tuple[str, ...]
    number_flags: tuple[str, ...]
    weeks: str | None
    partial_steps: str
    not_missing: tuple[float, ...]
    time_zone: str | None
    clock: str
    fiscal_year_end: str | None
    holidays: tuple[str, ...]
    trained: Trained | None = None  # for reading the table again, as a model needs it

    def __post_init__(self) -> None:
        if self.missing_rows is not None:
            one_of("missing_rows", self.missing_rows, MISSING_ROWS)
        one_of("duplicates", self.duplicates, ("error", "sum", "mean", "last"))
        one_of("partial_steps", self.partial_steps, ("unobserved", "keep"))
        one_of("weeks", self.weeks or "iso", WEEKS)
        if not self.time:
            raise ValueError("A table needs `time`: the column, or columns, of its time stamps.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.date_format not in (None, *UNIX, "excel") and not re.search(
            "%[YyG]", str(self.date_format)
        ):
            raise ValueError(
                f'date_format must be strftime codes with a year, as in "%d/%m/%Y", or '
                f"{', '.join(UNIX)} or excel, not {self.date_format!r}."
            )
        if self.step is not None:
            parse_step(self.step)
        one_of("clock", self.clock, ("local", "utc"))
        if self.time_zone is not None:
            check_zone(self.time_zone)
        if not re.fullmatch(r"\d{4}-\d\d-\d\d", self.fiscal_year_end or "2024-02-03"):
            raise ValueError(
                f"fiscal_year_end must be a date such as 2024-02-03, not {self.fiscal_year_end!r}."
            )
        for region in self.holidays:
            check_region(region)
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(
                f"Unknown encoding {self.encoding!r}. Try utf-8, cp1252 or utf-16."
            ) from None
        new_axis = (self.targets_axis,) if self.targets_axis else ()
        name, count = Counter(self.columns + new_axis).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"{name!r} is named {count} times among axes, time, targets, targets_axis, "
                "covariates, known_covariates and static_covariates. Give each column one role."
            )
        if TIME in self.axes + new_axis:
            raise ValueError(
                "No axis can be called 'time'. Give that column as `time`, or rename it."
            )
        for name in self.exclude:
            one_of("axis in `exclude`", name, self.axes + new_axis)
        if self.blank_label == "":
            raise ValueError("blank_label must be some text, as in `blank_label: none`.")
        if any(not flag or flag[0].isdigit() for flag in self.number_flags):
            raise ValueError(
                "number_flags must be texts that start with no digit, as in `[p, e]`, not "
                f"{list(self.number_flags)}."
            )
        for name, labels in self.order.items():
            one_of("axis or covariate in `order`", name, self.axes + self.all_covariates)
            if len(set(labels)) < len(labels):
                raise ValueError(
                    f"order lists a label of {name!r} twice: {list(labels)}. In YAML, quote "
                    'labels such as "007".'
                )

    @property
    def hints(self) -> Hints:
        """What these say of the calendar."""
        end = self.fiscal_year_end
        return Hints(
            step=self.step,
            weeks=self.weeks or "iso",
            year_end=int(ticks_of(np.array(end, "datetime64[D]"))) if end else None,
            closes=self.missing_rows in (None, UNOBSERVED),  # Otherwise such a step has a zero.
            trained=self.trained and self.trained[:2],
        )

    @property
    def all_covariates(self) -> tuple[str, ...]:
        """The past-only covariates, those known ahead, and the static ones."""
        return self.covariates + self.known_covariates + self.static_covariates

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that was named."""
        return self.axes + self.time + self.targets + self.all_covariates


def flow_list(texts: Iterable[str]) -> str:
    """Texts as a list that the user can paste into YAML."""
    return json.dumps(list(texts), ensure_ascii=False)


def check_fields(name: str, n_fields: int) -> None:
    """Refuse to read a table past the limit."""
    if n_fields > MAX_FIELDS:
        raise ValueError(
            f"{name} takes the table past the limit of {MAX_FIELDS:,} fields (rows x columns "
            "read). Use fewer rows or columns, or write a .npy array for ArraySource."
        )

"""Tables with a column per date or numbered step, as a spreadsheet's pivot table has."""

import numpy as np
import pyarrow as pa

from data_modules.sources.table.options import Options
from data_modules.sources.table.raw_columns import Part


def unpivoted(part: Part, options: Options) -> Part:
    """The part with one row per filled cell. One that has its time column stays as it is."""
    if options.time[0] in part.columns:
        return part
    dates = [name for name in part.columns if name not in options.columns]
    cells = pa.concat_arrays([part.text(date) for date in dates])
    filled = np.flatnonzero(cells.is_valid())
    date, row = np.divmod(filled, max(1, len(part)))
    kept = [name for name in part.columns if name in options.columns]
    columns = {name: part.columns[name].take(row) for name in kept}
    columns |= {options.time[0]: pa.array(dates).take(date), options.targets[0]: cells.take(filled)}
    typed = {name: part.typed[name][row] for name in kept if name in part.typed}
    typed[options.targets[0]] = np.concatenate([part.numbers(date) for date in dates])[filled]
    return Part(
        name=part.name,
        header=[cell for cell in part.header if cell.strip() not in dates],
        columns=columns,
        locate=lambda i: part.origin(row[i]),
        typed=typed,
        separator=part.separator,
        notes=part.notes,
        excluded=part.excluded,
        layout=", ".join(filter(None, [part.layout, f"a column for each of {len(dates):,} times"])),
    )

"""Every table of docs/results.md that runs make, by the name in its opening comment."""

from scripts.reproduce.depth_study import DEPTH_STUDY
from scripts.reproduce.experiments import TABLES, Comparison, Table
from scripts.reproduce.studies import COMPARISONS

ALL_TABLES: dict[str, Table | Comparison] = {**TABLES, **COMPARISONS, **DEPTH_STUDY}

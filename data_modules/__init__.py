"""Lightning data modules for data on a lattice, and the sources that read users' files."""

from data_modules.arrays import ArraySource
from data_modules.base import LatticeDataModule
from data_modules.hub import HubSource
from data_modules.info import SourceInfo
from data_modules.samples import SampleDataModule
from data_modules.scaling import Scaling
from data_modules.series import SeriesDataModule
from data_modules.table import TableSource
from data_modules.timeline import Timeline

__all__ = [
    "ArraySource",
    "HubSource",
    "LatticeDataModule",
    "SampleDataModule",
    "Scaling",
    "SeriesDataModule",
    "SourceInfo",
    "TableSource",
    "Timeline",
]

"""Lightning data modules for data on a lattice, and the sources that read users' files."""

from data_modules.modules.base import LatticeDataModule
from data_modules.modules.samples import SampleDataModule
from data_modules.modules.series import SeriesDataModule
from data_modules.modules.synthetic import SyntheticDataModule
from data_modules.modules.tokens import TokenDataModule
from data_modules.reading.scaling import Scaling
from data_modules.sources.arrays.source import ArraySource
from data_modules.sources.folders.source import FolderSource
from data_modules.sources.hub.source import HubSource
from data_modules.sources.hub.tokens import HubTokenSource
from data_modules.sources.info import SourceInfo
from data_modules.sources.synthetic.source import SyntheticSource
from data_modules.sources.table import TableSource
from data_modules.sources.text import TextSource
from data_modules.sources.torch_dataset import DatasetSource
from data_modules.sources.uea import TsSource
from data_modules.timelines.timeline import Timeline

__all__ = [
    "ArraySource",
    "DatasetSource",
    "FolderSource",
    "HubSource",
    "HubTokenSource",
    "LatticeDataModule",
    "SampleDataModule",
    "Scaling",
    "SeriesDataModule",
    "SourceInfo",
    "SyntheticDataModule",
    "SyntheticSource",
    "TableSource",
    "TextSource",
    "Timeline",
    "TokenDataModule",
    "TsSource",
]

"""Lightning data modules for data on a lattice, and the sources that read users' files."""

from data_modules.base import LatticeDataModule
from data_modules.reading.scaling import Scaling
from data_modules.samples import SampleDataModule
from data_modules.series import SeriesDataModule
from data_modules.sources.arrays.source import ArraySource
from data_modules.sources.hub.source import HubSource
from data_modules.sources.hub.tokens import HubTokenSource
from data_modules.sources.info import SourceInfo
from data_modules.sources.synthetic.source import SyntheticSource
from data_modules.sources.table import TableSource
from data_modules.sources.text import TextSource
from data_modules.synthetic import SyntheticDataModule
from data_modules.timelines.timeline import Timeline
from data_modules.tokens import TokenDataModule
from td_core.moved import redirect

__all__ = [
    "ArraySource",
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
]

# A config may name a class or a scaling function by the module that it was in.
_MOVED = {
    "arrays": "sources.arrays.source",
    "hub": "sources.hub.source",
    "info": "sources.info",
    "scaling": "reading.scaling",
    "table": "sources.table",
    "table.source": "sources.table.source",
    "timeline": "timelines.timeline",
}
redirect(__name__, _MOVED)

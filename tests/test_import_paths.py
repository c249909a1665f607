"""Import paths of earlier releases lead to today's objects."""

import pickle
import pkgutil

import pytest

import td_core


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("td_core.models.readouts:Readout", "td_core.heads.readouts:Readout"),
        ("td_core.models.channels:Window", "td_core.heads.channels:Window"),
        ("td_core.models.model:Model", "td_core:Model"),
        ("td_lightning.tasks.design:Design", "td_lightning.design.parts:Design"),
        ("td_lightning.callbacks.progress:EpochLines", "td_lightning.training.progress:EpochLines"),
        ("td_lightning.__main__:main", "td_lightning.cli.main:main"),
        ("data_modules.table.source:TableSource", "data_modules:TableSource"),
        ("data_modules.scaling:per_cell", "data_modules.reading.scaling:per_cell"),
    ],
)
def test_an_old_path_gives_the_same_object(old, new):
    assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)


def test_a_pickle_may_name_an_old_path():
    assert pickle.loads(b"ctd_core.models.model\nModel\n.") is td_core.Model

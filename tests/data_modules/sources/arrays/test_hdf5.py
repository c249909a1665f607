"""Runs in HDF5 files, laid out as The Well's and PDEBench's are."""

import pickle

import h5py
import numpy as np
import pytest
import torch

from data_modules import ArraySource, SampleDataModule, SeriesDataModule


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def write_well(path, runs=2, steps=5, times=None, reynolds=100.0):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(n_trajectories=runs, n_spatial_dims=2, reynolds=reynolds, name="flow")
        file["dimensions/time"] = np.arange(steps) / 2 if times is None else times
        file["dimensions/x"], file["dimensions/y"] = np.arange(4) / 4, np.arange(6) / 6
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        ring = file.create_group("boundary_conditions/y_periodic")
        ring.attrs.update(bc_type="PERIODIC", associated_dims=["y"])
        arrays = {
            "t0_fields/density": (noise(runs, steps, 4, 6), True, True, [True, True]),
            "t0_fields/depth": (noise(runs, 6), True, False, [False, True]),
            "t1_fields/velocity": (noise(runs, steps, 4, 6, 2), True, True, [True, True]),
            "scalars/forcing": (noise(steps), False, True, [False, False]),
        }
        for name, (values, by_run, timed, spans) in arrays.items():
            file[name] = values
            file[name].attrs.update(sample_varying=by_run, time_varying=timed, dim_varying=spans)
    return path


def steps_of(source):
    values = source.lattice.scatter(source[: len(source)]).numpy()
    return dict(zip(source.info.features, np.moveaxis(values, -1, 0), strict=True))


def test_the_wells_fields_parameters_and_boundaries_are_read_as_stored(tmp_path):
    source = ArraySource(write_well(tmp_path / "flow.hdf5"))
    assert source.info.targets == ("density", "velocity_x", "velocity_y")
    assert set(source.info.known) == {"reynolds", "depth", "forcing"}
    assert source.info.runs.lengths == (5, 5) and source.lattice.periodic == ("y",)
    expected = {
        "density": noise(2, 5, 4, 6),
        "velocity_x": noise(2, 5, 4, 6, 2)[..., 0],
        "velocity_y": noise(2, 5, 4, 6, 2)[..., 1],
        "depth": noise(2, 6)[:, None, None],
        "forcing": noise(5)[:, None, None],
        "reynolds": 100,
    }
    for name, values in steps_of(source).items():
        assert (values.reshape(2, 5, 4, 6) == expected[name]).all(), name
    assert ArraySource(source.path, "velocity").info.targets == ("velocity_x", "velocity_y")
    assert ArraySource(source.path, covariates=["forcing"]).info.past == ("forcing",)
    assert torch.equal(pickle.loads(pickle.dumps(source))[3:7], source[:10][3:7])


def test_pdebenchs_two_layouts_give_the_same_steps(tmp_path):
    values = noise(11, 5, 4, 6, 2)
    with h5py.File(tmp_path / "groups.h5", "w") as file:
        for run, data in enumerate(values):
            file[f"{run}/data"], file[f"{run}/grid/t"] = data, np.arange(5)
    with h5py.File(tmp_path / "arrays.hdf5", "w") as file:
        file["Vx"], file["density"] = values[..., 0], values[..., 1]
        for axis, size in {"x": 4, "y": 6, "t": 6}.items():  # Its times run one past the steps.
            file[f"{axis}-coordinate"] = np.arange(size) / size
    for name in ("groups.h5", "arrays.hdf5"):
        source = ArraySource(tmp_path / name)
        assert source.lattice.names == ("x", "y") and source.info.runs.lengths == (5,) * 11
        np.testing.assert_array_equal(source[:55].reshape(values.shape), values)


def test_files_and_folders_name_the_splits(tmp_path):
    for name, runs in {"test/a": 1, "train/re_1": 2, "train/re_2": 1, "valid/a": 2}.items():
        write_well(tmp_path / f"{name}.hdf5", runs, reynolds=len(name))
    data = SeriesDataModule(ArraySource(tmp_path), 1, 1)
    assert data.info.runs.counts == (3, 2, 1) and data.size("train") == 3 * 4
    column = data.info.known.index("reynolds")
    for split, value in {"train": 10, "val": 7, "test": 6}.items():
        assert (
            data.batch(split, range(data.size(split)))["covariates"][..., column] == value
        ).all()
    write_well(tmp_path / "more.hdf5")
    with pytest.raises(ValueError, match=r"more\.hdf5 for none"):
        len(ArraySource(tmp_path))


def test_unclear_files_are_refused_with_the_cause(tmp_path):
    with pytest.raises(ValueError, match="do not rise evenly"):
        len(ArraySource(write_well(tmp_path / "uneven.h5", times=[0, 1, 2, 4, 8])))
    paths = [write_well(tmp_path / f"{n}.h5", times=n * np.arange(5)) for n in (1, 2)]
    with pytest.raises(ValueError, match=r"time steps of 1, and .* of 2"):
        len(ArraySource(paths))
    with pytest.raises(ValueError, match="SeriesDataModule"):
        SampleDataModule(ArraySource(paths[0])).size("train")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["results/u"] = noise(3, 4)
    with pytest.raises(ValueError, match="holds 'results', and is laid out neither"):
        len(ArraySource(tmp_path / "other.h5"))

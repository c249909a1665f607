import pytest
import torch

import td_core as td
from td_core.ops.common.recurrence import exported_recurrence, linear_recurrence
from td_lightning.exporting import forms, writing
from td_lightning.exporting.interface import Interface
from tests.td_core.pipeline.whole import COVARIATES, FORECAST, whole


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9])
def test_each_form_equals_torchs_own(length):
    a, b = torch.rand(2, 2, length, 3, dtype=torch.float64)
    torch.testing.assert_close(exported_recurrence(a, b), linear_recurrence(a, b))
    assert torch.equal(forms.cummax(b, 1).values, b.cummax(1).values)
    gram = b @ b.mT + 0.1 * torch.eye(length)
    torch.testing.assert_close(forms.inverse(gram).inverse, gram.inverse())
    index = torch.randint(length, (length,))
    torch.testing.assert_close(forms.index_add(a, -2, index, b), a.index_add(-2, index, b))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda y: y + 0.01 * y.std(), "differ from torch's"),
        (lambda y: y.where(y != y.max(), torch.nan), "differ from torch's"),
        (lambda y: y[:1].expand_as(y), "differ from torch's"),
        (lambda y: y[:1], "in the shape"),
        (lambda y: 1 / 0, r"cannot be exported as \.pt2: division by zero"),
    ],
)
def test_a_file_that_answers_otherwise_is_not_kept(harm, message, tmp_path, monkeypatch):
    model, path = whole(), tmp_path / "model.pt2"

    def write(interface, partial):
        partial.write_text("new")
        return lambda inputs: harm(model(**inputs))

    path.write_text("old")
    monkeypatch.setattr(writing, "_write_program", write)
    with pytest.raises(ValueError, match=message):
        writing.export(Interface(model, 4), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_offset_in_the_units_hides_no_error():
    kelvin = torch.tensor([[0, 288.0, 288.5, 289.0]])
    assert writing._error(kelvin + 0.01 * (kelvin > 0), kelvin) > writing.TOLERANCE
    assert writing._error(kelvin.nextafter(2 * kelvin), kelvin) == 0


def test_a_model_that_branches_on_its_values_is_refused_with_the_reason(tmp_path):
    model = whole("per_cell", "linear", td.Lattice((2, 2), time=True))
    model.encoder.register_forward_hook(lambda _, inputs, y: y if y.sum() > 0 else -y)
    with pytest.raises(ValueError, match=r"cannot be exported as \.pt2: .*data-dependent"):
        writing.export(Interface(model, 4), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("readout", "options", "message"),
    [
        (FORECAST, {"steps": 5}, "reads 6 steps"),
        ("per_cell", {"steps": None}, "--steps 28"),
        ("per_cell", {"steps": 0}, "--steps 28"),
        ("per_cell", {"steps": 3, "history": True}, "stored scale"),
    ],
)
def test_inputs_that_the_model_does_not_take_are_refused(readout, options, message):
    with pytest.raises(ValueError, match=message):
        Interface(whole(readout), **options)


@pytest.mark.parametrize(("packed", "cells"), [(False, (3, 5)), (True, (8,))])
def test_the_examples_are_the_models_own_inputs_with_gaps(packed, cells):
    model = whole(FORECAST, scale="history", calendar=["week"], **COVARIATES)
    inputs = Interface(model, 6, packed, history=True).example(2)
    assert {name: x.shape[1:] for name, x in inputs.items()} == {
        "values": (6, *cells, 1),
        "times": (6,),
        "covariates": (10, *cells, 3),
        "history": (11, *cells, 4),
    }
    assert inputs["values"].isnan().any() and model(**inputs).isfinite().all()

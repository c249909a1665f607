import pytest
import torch
from torch.testing import assert_close

import td_core as td
from td_core.pipeline.language import Sampling

GRID = td.Lattice((2, 2), ("row", "column"), [[True, False], [True, True]], time=True)


def build(lattice=None, kind="transformer", input_len=None, **options):
    backbone = {"kind": kind, "d_model": 8, "n_layers": 3, "lattice": lattice, **options}
    parts = {"encoder": {"kind": "token", "n_tokens": 11}}
    parts["readout"] = {"kind": "tied", "input_len": input_len}
    return td.build({"model": backbone, **parts}).eval()


def test_the_readout_uses_the_encoders_table_and_no_other():
    model, ids = build(), torch.tensor([[3, -1, 10]])
    table = model.encoder.table.weight
    stream = torch.stack([table[3], torch.zeros(8), table[10]])[None]
    assert_close(model(ids), model.readout.norm(model.backbone(stream)) @ table.T)
    assert [name for name, p in model.named_parameters() if 11 in p.shape] == [
        "encoder.table.weight"
    ]


@pytest.mark.parametrize("lattice", [None, GRID])
@pytest.mark.parametrize(
    "options", [{"memory": {}}, {"kind": "tcn", "plan": {"bidirectional": False}}]
)
def test_stepping_equals_a_full_pass(lattice, options):
    model = build(lattice, **options)
    ids = torch.randint(11, (2, 5, *(lattice.shape if lattice else ())))
    whole, (first, state) = model(ids), model.prefill(ids[:, :3])
    assert whole.shape == (*ids.shape, 11)
    assert_close(first, whole[:, :3])
    assert_close(model.step(ids[:, 0])[0], whole[:, 0])
    for t in (3, 4):
        logits, state = model.step(ids[:, t], state)
        assert_close(logits, whole[:, t])


def greedy(model, ids, starts):
    for start in starts:
        ids = torch.cat([ids, model(ids[:, start:])[:, -1:].argmax(-1)], 1)
    return ids


def restless(model):
    """Untrained, a tied model repeats its last token, whatever came before."""
    with torch.no_grad():
        for weight in model.backbone.parameters():
            if weight.ndim == 2:
                weight.add_(torch.randn_like(weight))
    return model


@pytest.mark.parametrize("kind", ["transformer", "s4_nd"])
def test_generation_equals_full_passes_and_keeps_to_its_context(kind):
    model, prompt = restless(build(kind=kind, input_len=4)), torch.randint(11, (6, 3))
    unlimited = model.generate(prompt, 6, temperature=0, context=100)
    assert torch.equal(unlimited, greedy(model, prompt, [0] * 6)[:, 3:])
    limited = model.generate(prompt, 6, temperature=0)
    assert torch.equal(limited, greedy(model, prompt, [0, 0, 3, 3, 3, 6])[:, 3:])
    assert not torch.equal(limited, unlimited)


def test_generation_on_a_lattice_marks_absent_cells():
    model, prompt = restless(build(GRID)), torch.randint(11, (1, 2, 2, 2))
    made = model.generate(prompt, 3, temperature=0)
    assert torch.equal(made, greedy(model, prompt, [0] * 3)[:, 2:].where(GRID.valid, -1))


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_options(options, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, 4)
    found, shares = Sampling(**options).draw(logits).bincount(minlength=4), torch.tensor(shares)
    assert_close(found / 20_000, shares / shares.sum(), rtol=0, atol=0.015)
    assert torch.equal(found == 0, shares == 0)


def test_it_survives_a_file_half_precision_and_a_move(tmp_path):
    model, ids = build(GRID), torch.randint(11, (2, 3, 2, 2))
    td.save(model, tmp_path / "m.safetensors")
    assert torch.equal(td.load(tmp_path / "m.safetensors")(ids.to(torch.uint8)), model(ids))
    assert_close(model.on(GRID)(ids), model(ids))
    whole = model(ids)
    assert_close(model.bfloat16()(ids), whole, rtol=0, atol=0.2)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: build()(torch.zeros(1, 2)), "must be a tensor of integers, not torch.float32"),
        (lambda: build()(torch.tensor([1, 2])), r"must be \(batch, time\)"),
        (lambda: build()(torch.tensor([[11]])), "tokens are 0 to 10.*given 11"),
        (lambda: build().generate(torch.zeros(1, 0).long(), 1), "at least one token"),
        (lambda: build(plan=["time+", "time-", "time+"]), "Layer 1 runs backward in time"),
        (lambda: build(kind="s4_nd", bidirectional="time"), "Layer 0 runs backward in time"),
        (lambda: build(td.Lattice((2,))), "needs a time axis"),
        (lambda: td.build({"model": "gru", "readout": "tied"}), "only work together"),
        (lambda: Sampling(temperature=-1), "temperature must be 0 or more"),
        (lambda: Sampling(top_p=0), "top_p must be above 0"),
    ],
)
def test_refusals(wrong, message):
    with pytest.raises(ValueError, match=message):
        wrong()

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import td_core as td
from data_modules import TextSource, TokenDataModule
from td_lightning import Forecaster, LanguageModel
from tests.td_lightning.tasks.small import GRU, fitted, scores, series, table, tokens

SMALL = {"kind": "gru", "d_model": 16, "n_layers": 1}


def text(**options):
    Path("a.txt").write_text("abacad " * 150)
    return TokenDataModule(TextSource("a.txt"), 16, [0.8, 0.1, 0.1], **options)


def test_it_learns_a_text_scores_it_and_continues_it():
    task, data = LanguageModel(SMALL, lr=0.05, new_tokens=30, temperature=0), text()
    fitted(task, data, max_epochs=15, limit_val_batches=0)
    found = scores(task, data)
    batch = data.batch("test", range(data.size("test")))
    logits, targets = task.model(batch["values"]).flatten(0, -2), batch["targets"].flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=-1).item()
    assert found["test/loss"] == pytest.approx(loss, rel=1e-5) and loss < 0.2
    assert found["test/perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    rows = table(task, text(prompt=["abac", "d a"]))
    assert rows.to_dict("list") == {
        "prompt": ["abac", "d a"],
        "sample": [0, 0],
        "continuation": [("abacad " * 6)[at : at + 30] for at in (4, 1)],
    }


def test_draws_depend_on_the_seed_and_not_on_the_batches(monkeypatch):
    task, prompts = LanguageModel(SMALL, new_tokens=8, samples=2), ["a", "longer", "a"]
    task.build(text())
    together, apart = (table(task, text(prompt=prompts, batch_size=n)) for n in (3, 1))
    assert together.equals(apart) and together["continuation"].nunique() == 6
    assert not any("\x1b" <= c < " " for c in "".join(together["continuation"]))
    monkeypatch.setenv("PL_GLOBAL_SEED", "77")
    assert not together.equals(table(task, text(prompt=prompts)))


def test_ids_on_a_lattice_get_a_row_per_cell_and_step():
    task, data = LanguageModel(GRU, new_tokens=2, temperature=0), tokens()
    fitted(task, data)
    rows = table(task, data)
    assert list(rows) == ["prompt", "sample", "step", "shop", "token"]
    want = task.model.eval().generate(data.batch("predict", [1])["values"], 2, temperature=0)
    assert rows[rows["prompt"] == 1]["token"].tolist() == want.flatten().tolist()


@pytest.mark.parametrize("part", ["whole", "backbone"])
def test_a_memory_can_be_added_to_trained_weights_if_it_starts_at_zero(part):
    plain, data = LanguageModel(SMALL), text()
    plain.build(data)
    td.save(plain.model if part == "whole" else plain.model.backbone, "m.safetensors")
    task = LanguageModel({"memory": {"zero_init": True}}, weights="m.safetensors", freeze=True)
    task.build(data)
    x = torch.randn(2, 3, 16)
    plain.model.requires_grad_(False)  # A frozen layer takes another kernel, with other rounding.
    with torch.no_grad():
        assert torch.equal(task.model.backbone(x), plain.model.backbone(x))
    trained = [name for name, p in task.model.backbone.named_parameters() if p.requires_grad]
    assert trained and all(name.startswith("stack.memory.") for name in trained)
    with pytest.raises(ValueError, match="zero_init"):
        LanguageModel({"memory": {}}, weights="m.safetensors").build(data)


def test_a_model_of_values_and_one_of_tokens_share_only_their_backbone():
    language = LanguageModel(GRU)
    language.build(tokens())
    td.save(language.model, "language.safetensors")
    forecaster = Forecaster(weights="language.safetensors")
    forecaster.build(series())
    td.save(forecaster.model, "forecaster.safetensors")
    again = LanguageModel(weights="forecaster.safetensors")
    again.build(tokens())
    torch.testing.assert_close(*(t.model.backbone.state_dict() for t in (again, language)))


def test_data_with_other_tokens_is_refused():
    task = LanguageModel(GRU)
    task.build(tokens())
    with pytest.raises(ValueError, match="has 99 kinds of token"):
        scores(task, tokens(n_tokens=99))
    with pytest.raises(ValueError, match=r"raise model\.encoder\.n_tokens"):
        LanguageModel(GRU, {"n_tokens": 2}).build(tokens())
    task = LanguageModel(SMALL)
    task.build(text())
    ids = td.data.TensorSource(torch.arange(99)[:, None])
    with pytest.raises(ValueError, match=r"\['byte'\].*\['token'\]"):
        scores(task, TokenDataModule(ids))

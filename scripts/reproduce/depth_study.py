"""The study on text: a wider `austen`, with and without the depth memory."""

from typing import Any

from scripts.reproduce.experiments import Comparison, Experiment, Table, as_flags

SEARCH_STEPS = 320
_PLAIN: dict[str, Any] = {"kind": "transformer", "d_model": 256, "n_layers": 6}
_WIDENED = _PLAIN | {"d_model": 264}  # It has the parameters that the memory adds, and 1% more.
_MEMORY: dict[str, Any] = _PLAIN | {"memory": {}}


def _run(
    name: str, backbone: dict[str, Any], lr: float, steps: int, seeds: tuple[int, ...] = (0, 1)
) -> Experiment:
    settings = {
        "model.backbone": backbone,
        "model.lr": lr,
        "model.warmup_steps": 50,
        "data.input_len": 128,
        "data.split": [0.97, 0.02, 0.01],
        "trainer.max_steps": steps,
        "trainer.val_check_interval": steps,
        "test_after_fit": False,
        "predict_after_fit": False,
    }
    return Experiment(f"austen_{name}", "austen", as_flags(settings), ("loss",), seeds)


def _search(name: str, backbone: dict[str, Any]) -> dict[str, Experiment]:
    rates = (0.0005, 0.001, 0.002, 0.004)
    return {f"Rate {lr}": _run(f"{name}_{lr}", backbone, lr, SEARCH_STEPS, (0,)) for lr in rates}


DEPTH_STUDY: dict[str, Table | Comparison] = {
    "rates": Comparison(
        "Transformer",
        {
            "Plain": _search("plain", _PLAIN),
            "Widened": _search("widened", _WIDENED),
            "With the memory": _search("memory", _MEMORY),
        },
    ),
}

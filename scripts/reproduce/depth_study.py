"""The study on text: a wider `austen`, with and without the depth memory."""

from typing import Any

from scripts.reproduce.experiments import Comparison, Experiment, Table, as_flags

SEARCH_STEPS, ONE_PASS = 320, 1910
_RATES, _BEST_RATE = (0.0005, 0.001, 0.002, 0.004), 0.001
_PLAIN: dict[str, Any] = {"kind": "transformer", "d_model": 256, "n_layers": 6}
_SHALLOW = _PLAIN | {"n_layers": 3}
_WIDENED = _PLAIN | {"d_model": 264}  # It has the parameters that the memory adds, and 1% more.
_MEMORY: dict[str, Any] = _PLAIN | {"memory": {}}
_SMALL_KEY: dict[str, Any] = _PLAIN | {"memory": {"key_dim": 4}}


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


def _search(name: str, backbone: dict[str, Any], *rates: float) -> dict[str, Experiment]:
    return {f"Rate {lr}": _run(f"{name}_{lr}", backbone, lr, SEARCH_STEPS, (0,)) for lr in rates}


def _full(name: str, backbone: dict[str, Any], lr: float = _BEST_RATE) -> Experiment:
    return _run(f"full_{name}_{lr}", backbone, lr, ONE_PASS, (0, 1) if lr == _BEST_RATE else (0,))


def _full_search(name: str, backbone: dict[str, Any], *rates: float) -> dict[str, Experiment]:
    return {f"Rate {lr}": _full(name, backbone, lr) for lr in rates}


DEPTH_STUDY: dict[str, Table | Comparison] = {
    "depth": Table(
        "Transformer",
        "val",
        {
            "Plain": _full("plain", _PLAIN),
            "Plain, of 3 layers": _run("full_shallow", _SHALLOW, _BEST_RATE, ONE_PASS, (0,)),
            "Widened": _full("widened", _WIDENED),
            "With the memory": _full("memory", _MEMORY),
            # The last two stop where the plain stack's CPU time is nearly up.
            "With the memory, for 1,570 steps": _run(
                "full_memory_stopped", _MEMORY, _BEST_RATE, 1570
            ),
            "With `key_dim: 4`, for 1,760 steps": _run(
                "full_small_key", _SMALL_KEY, _BEST_RATE, 1760
            ),
        },
    ),
    "rates": Comparison(
        "Transformer",
        {
            "Plain, 320 steps": _search("plain", _PLAIN, *_RATES),
            "Plain, of 3 layers, 320 steps": _search("shallow", _SHALLOW, *_RATES[1:3]),
            "Widened, 320 steps": _search("widened", _WIDENED, *_RATES),
            "With the memory, 320 steps": _search("memory", _MEMORY, *_RATES),
            "Plain, one pass": _full_search("plain", _PLAIN, *_RATES[:3]),
            "With the memory, one pass": _full_search("memory", _MEMORY, *_RATES[1:3]),
        },
    ),
}

"""The study that compares backbones at equal CPU seconds."""

import json
from dataclasses import dataclass
from typing import Any

from scripts.reproduce.experiments import NO_MIRROR, Experiment

Spec = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Validation scores, with an experiment for each row and column."""

    heading: str
    rows: dict[str, dict[str, Experiment]]

    @property
    def experiments(self) -> list[Experiment]:
        """Row by row."""
        return [each for row in self.rows.values() for each in row.values()]


@dataclass(frozen=True)
class _Task:
    """A shipped config, changed so that the backbone does most of the work."""

    config: str
    metric: str
    axes: tuple[str, ...]
    seconds: int
    width: int
    flags: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        """Of its column."""
        return f"`{self.config}`: `{self.metric}`"

    def run(self, name: str, backbone: Spec, *own: str) -> Experiment:
        """It trains for its CPU seconds, and is validated once, at their end."""
        budget = {"class_path": "scripts.reproduce.budget.Budget"}
        settings = {
            "model.backbone": {"d_model": self.width} | backbone,
            "model.warmup_steps": 20,
            "trainer.callbacks": [budget | {"init_args": {"seconds": self.seconds}}],
            "trainer.max_epochs": -1,
            "trainer.check_val_every_n_epoch": None,
            "trainer.val_check_interval": 10**9,
            "test_after_fit": False,
        }
        flags = _flags(settings) + self.flags + own
        return Experiment(f"{self.config}_{name}", self.config, flags, (self.metric,), (0, 1))


def _flags(settings: Spec) -> tuple[str, ...]:
    return tuple(word for key, x in settings.items() for word in (f"--{key}", json.dumps(x)))


_STEM = {"kind": "conv", "size": {"height": 4, "width": 4}, "channels": [32]}
_TOKENS = NO_MIRROR + _flags({"model.encoder": _STEM, "data.batch_size": 64})
TASKS = (
    _Task("flow", "relative_l2", ("x", "y"), 90, 32),
    _Task("hippocampus", "dice", ("x", "y", "z"), 180, 32, NO_MIRROR),
    _Task("cifar10", "accuracy", ("height", "width"), 90, 64, _TOKENS),
)
_MAMBA: Spec = {"kind": "mamba_nd", "d_state": 16}
_S4ND: Spec = {"kind": "s4_nd", "d_state": 8, "n_layers": 3}


def _row(name: str, backbone: Spec) -> dict[str, Experiment]:
    return {task.title: task.run(name, backbone) for task in TASKS}


def _one_way(task: _Task) -> Experiment:
    return task.run("one_way", _MAMBA | {"plan": [f"{axis}+" for axis in task.axes] * 2})


def _one_line(task: _Task) -> Experiment:
    """All cells row by row, forward and back. Such a line cannot wrap around a torus."""
    plan = [f"{task.axes[-1]}{way}" for way in "+-" * len(task.axes)]
    flat = _flags({"data.source.periodic": []}) if task.config == "flow" else ()
    return task.run("one_line", _MAMBA | {"nd_method": "flatten", "plan": plan}, *flat)


COMPARISONS = {
    "backbones": Comparison(
        "Backbone",
        {
            "S4ND": _row("s4nd", _S4ND),
            "S4ND with `local_conv`": _row("s4nd_local", _S4ND | {"local_conv": 3}),
            "Mamba-2": _row("mamba2", _MAMBA),
            "Mamba-3": _row("mamba3", _MAMBA | {"version": 3}),
            "GRU": _row("gru", {"kind": "gru", "plan": "paired"}),
            "Axial attention": _row("attention", {"kind": "transformer", "mlp_ratio": 2}),
            "TCN": _row("tcn", {"kind": "tcn", "plan": "paired", "levels": 3}),
            "Mamba-2, each axis one way": {task.title: _one_way(task) for task in TASKS},
            "Mamba-2, one flattened line": {task.title: _one_line(task) for task in TASKS},
        },
    ),
}

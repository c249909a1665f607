"""The studies on grids, which compare backbones and the depth memory at equal CPU seconds."""

from dataclasses import dataclass
from typing import Any

from scripts.reproduce.experiments import NO_MIRROR, Comparison, Experiment, as_flags

Spec = dict[str, Any]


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
        flags = as_flags(settings) + self.flags + own
        return Experiment(f"{self.config}_{name}", self.config, flags, (self.metric,), (0, 1))


_STEM = {"kind": "conv", "size": {"height": 4, "width": 4}, "channels": [32]}
_TOKENS = NO_MIRROR + as_flags({"model.encoder": _STEM, "data.batch_size": 64})
TASKS = (
    _Task("flow", "relative_l2", ("x", "y"), 90, 32),
    _Task("hippocampus", "dice", ("x", "y", "z"), 180, 32, NO_MIRROR),
    _Task("cifar10", "accuracy", ("height", "width"), 90, 64, _TOKENS),
)
_PLANES = [task for task in TASKS if len(task.axes) == 2]
_MAMBA: Spec = {"kind": "mamba_nd", "d_state": 16}
_S4ND: Spec = {"kind": "s4_nd", "d_state": 8, "n_layers": 3}
_GRU: Spec = {"kind": "gru", "plan": "paired"}
_ATTENTION: Spec = {"kind": "transformer", "mlp_ratio": 2}


def _row(name: str, backbone: Spec) -> dict[str, Experiment]:
    return {task.title: task.run(name, backbone) for task in TASKS}


def _one_way(task: _Task) -> Experiment:
    return task.run("one_way", _MAMBA | {"plan": [f"{axis}+" for axis in task.axes] * 2})


def _one_line(task: _Task) -> Experiment:
    """All cells row by row, forward and back. Such a line cannot wrap around a torus."""
    plan = [f"{task.axes[-1]}{way}" for way in "+-" * len(task.axes)]
    flat = as_flags({"data.source.periodic": []}) if task.config == "flow" else ()
    return task.run("one_line", _MAMBA | {"nd_method": "flatten", "plan": plan}, *flat)


def _on_planes(name: str, backbone: Spec, **more: Any) -> dict[str, Experiment]:
    return {task.title: task.run(name, backbone | more) for task in _PLANES}


def _stopped_early(task: _Task) -> Experiment:
    """Attention with no memory, for about the steps that it takes with one."""
    steps = {"trainer.callbacks": [], "trainer.max_steps": 380, "trainer.val_check_interval": 380}
    return task.run("attention_stopped", _ATTENTION, *as_flags(steps))


COMPARISONS = {
    "backbones": Comparison(
        "Backbone",
        {
            "S4ND": _row("s4nd", _S4ND),
            "S4ND with `local_conv`": _row("s4nd_local", _S4ND | {"local_conv": 3}),
            "Mamba-2": _row("mamba2", _MAMBA),
            "Mamba-3": _row("mamba3", _MAMBA | {"version": 3}),
            "GRU": _row("gru", _GRU),
            "GRU with an MLP": _row("gru_mlp", _GRU | {"mlp_ratio": 2}),
            "Axial attention": _row("attention", _ATTENTION),
            "TCN": _row("tcn", {"kind": "tcn", "plan": "paired", "levels": 3}),
            "Mamba-2, each axis one way": {task.title: _one_way(task) for task in TASKS},
            "Mamba-2, one flattened line": {task.title: _one_line(task) for task in TASKS},
        },
    ),
    "memory": Comparison(
        "Backbone",
        {
            "GRU": _on_planes("gru", _GRU),
            "GRU with the memory": _on_planes("gru_memory", _GRU, memory={}),
            "Axial attention": _on_planes("attention", _ATTENTION),
            "Axial attention with the memory": _on_planes(
                "attention_memory", _ATTENTION, memory={}
            ),
            "The same, by the delta rule with a key of 4": _on_planes(
                "attention_cheap", _ATTENTION, memory={"rule": "delta", "key_dim": 4}
            ),
            "Axial attention, for 380 steps": {
                task.title: _stopped_early(task) for task in _PLANES
            },
        },
    ),
}

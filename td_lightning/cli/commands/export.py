"""`td export`: a trained model as an ONNX file, or as a ``torch.export`` program."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from td_core.checkpoint import load
from td_core.locations import MODEL
from td_core.pipeline.model import Model
from td_lightning.cli import configs
from td_lightning.cli.imports import import_modules
from td_lightning.exporting.interface import Interface
from td_lightning.exporting.writing import check_path, export
from td_lightning.outputs import folder
from td_lightning.outputs.console import log


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td export RUN --output model.onnx [--steps N] [--packed] [--history]``."""
    options = _parser().parse_args(arguments)
    model, trained_steps = _read(Path(options.run).expanduser())
    steps = getattr(model.readout, "input_len", None)
    steps = steps or (trained_steps if model.lattice.time else None)
    steps = steps if options.steps is None else options.steps
    interface = Interface(model, steps, options.packed, options.history)
    output = Path(options.output).expanduser()
    check_path(output)
    log.info("Tracing the model, which can take a few minutes.")
    error = export(interface, output)
    log.info(
        f"Wrote {output}. On made-up inputs it differs from torch by {error:.1e} of the range."
    )
    for name, x in interface.example(1).items():
        free = ["batch", "any"] if name == "history" else ["batch"]
        sizes = ", ".join(map(str, [*free, *x.shape[len(free) :]]))
        log.info(f"  {name}: {str(x.dtype).removeprefix('torch.')} ({sizes})")
    if model.features.scale == "history" and not options.history:
        log.info(
            "Note: The file scales each series by its window alone, and `td predict` by all of its "
            "past. With --history the file takes the older steps too, and then the two agree."
        )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="td export",
        description="Write a trained model as a file that runs without td-lightning. The file is "
        "run and compared with the model before it is kept.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="a run folder or a model file")
    parser.add_argument(
        "--output",
        default="model.onnx",
        metavar="FILE",
        help="ending in .onnx, or in .pt2 for a torch.export program (default: model.onnx)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the time steps in `values`, for a model that is no forecaster (default: the run's)",
    )
    parser.add_argument(
        "--packed", action="store_true", help="one axis of existing cells, not the lattice's axes"
    )
    parser.add_argument(
        "--history", action="store_true", help="also take the steps before the window"
    )
    return parser


def _read(path: Path) -> tuple[Model, int | None]:
    """The model, in float32, and the length of its run's windows if that is stored."""
    steps = None
    if path.suffix == ".ckpt":
        raise ValueError(f"{path} is a checkpoint. Give its run's folder instead.")
    if not path.exists():
        raise FileNotFoundError(f"There is no run folder or model file at {path}.")
    if path.is_dir():
        if not (path / MODEL).is_file():
            fits = [run for run in folder.runs(path).values() if any(run.glob("*.safetensors"))]
            hint = f"one run, such as {fits[-1]}" if fits else "the folder of a finished `td fit`"
            raise ValueError(f"{path} holds no model.safetensors. Give {hint}.")
        if (path / "config.yaml").is_file():
            config = configs.read(path / "config.yaml")
            import_modules(configs.imports_of(config))
            steps = config.get("data", {}).get("init_args", {}).get("input_len")
        path = path / MODEL
    model = load(path)
    if not isinstance(model, Model):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, and not a task's whole model. Export it from "
            "Python, with torch.export.export."
        )
    return model.float(), steps

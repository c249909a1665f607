"""`td predict`: a checkpoint's predictions, as a table or as arrays."""

from collections.abc import Sequence
from typing import Any

from td_lightning.cli import configs
from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import checked_output, make_run, trained_checkpoint


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td predict --ckpt_path CHECKPOINT [--output FILE] ...``."""
    parsed = Parsed("predict", arguments, imports)
    checkpoint = trained_checkpoint(parsed)
    if checkpoint and (fitted := checkpoint.absolute().parent.parent / "config.yaml").is_file():
        left = _left_behind(parsed, (configs.read(fitted).get("data") or {}).get("init_args", {}))
        if left:
            flags = [f"--data.{key}=null" for key in left]
            if not any(word.startswith("--data.split") for word in arguments):
                flags.append("--data.split=[0,0,1]")
            parsed = Parsed("predict", [*arguments, *flags], imports)
    output = checked_output(parsed, arrays=True)
    with make_run(parsed) as run:
        run.predict(checkpoint, output)
    return 0


def _left_behind(parsed: Parsed, fitted: dict[str, Any]) -> list[str]:
    """The fit's test set and targets, if the source is new: its samples are those to predict."""
    now = parsed.stored["data"].get("init_args", {})

    def moved(key: str) -> bool:
        sources = ((data.get(key) or {}).get("init_args", {}) for data in (now, fitted))
        return next(sources).get("path") != next(sources).get("path")

    if not moved("source") or moved("test_source"):
        return []
    left = [k for k in ("targets", "test_split") if now.get(k) and now[k] == fitted.get(k)]
    if now.get("test_split") and _has_test_split(parsed):
        return []
    return left + ["test_source"] * bool(now.get("test_source"))


def _has_test_split(parsed: Parsed) -> bool:
    try:
        return len(parsed.build("data").data.test_source) > 0
    except ValueError:
        return False

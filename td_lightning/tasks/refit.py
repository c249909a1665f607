"""What a forecaster that was refitted on all its data remembers of that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from data_modules import SeriesDataModule
from data_modules.timelines.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Refit:
    """What a refit takes over from the fit before it. Its checkpoints store this.

    Args:
        steps: How long to train.
        first_run: The folder of that fit, which has the test scores.
        calibration: That model's, as plain values.
        trained_before: The label of the step after the last one trained on.
        ridge_share: How much of the ridge baseline that model had blended in.
        from_scratch: Whether it did without the built-in weights.
    """

    steps: int
    first_run: str
    calibration: dict[str, Any] | None
    trained_before: str = ""
    ridge_share: float = 0.0
    from_scratch: bool = False

    def refuse_steps_trained_on(self, data: SeriesDataModule, split: str) -> None:
        """Refuse to score a split that has any of those steps as a target."""
        if not data.size(split):
            return
        timeline, end = cast(Timeline, data.info.timeline), self.trained_before
        if (first := max(data.bounds[split][0], data.least_len)) < timeline.index(end):
            earlier = self.first_run
            where = f", in {earlier}," if Path(earlier).is_dir() else ""
            raise ValueError(
                f"This model was refitted on all the steps before {end}, and the {split} split "
                f"starts at {timeline.label(first)}, so its scores would flatter it. Score the "
                f"model from before the refit{where} or run `td backtest`. "
                f'With newer data, test with data.split: ["{end}", "{end}"].'
            )

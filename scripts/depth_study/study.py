"""Which runs the study has, and the file that holds those that have finished."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_modules import TokenDataModule
from scripts.depth_study.training import Recipe, equal_width, train_together

PLAIN, WIDER, RLS, DELTA = "Plain", "Plain, widened", "Memory", "Memory, delta rule"
SHORTER = "Memory, in the plain stack's seconds"
FIRST_RATE = 0.01
MOST_RATES = 6
TIMED_STEPS = 24  # Of the runs that find how many steps the memory takes in the plain stack's time.


@dataclass
class Study:
    """A search for each variant's rate at each depth, and runs with fresh seeds at one depth.

    Args:
        path: One line of JSON for each finished run. Those are not repeated.
        data: The text. Without it nothing is trained, and only finished runs are found.
    """

    path: Path
    data: TokenDataModule | None
    width: int
    search_steps: int
    steps: int
    results: dict[Recipe, dict[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.results = {Recipe(**result["recipe"]): result for result in map(json.loads, lines)}

    def _finish(self, recipes: list[Recipe]) -> bool:
        """Train those that have no result. Whether all have one now."""
        missing = [recipe for recipe in recipes if recipe not in self.results]
        if missing and self.data is not None:
            results = train_together(missing, self.data)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.writelines(json.dumps(result) + "\n" for result in results)
            for recipe, result in zip(missing, results, strict=True):
                print(f"{recipe}: {result['loss']:.4f} in {result['seconds']:.0f} s", flush=True)
                self.results[recipe] = result
        return all(recipe in self.results for recipe in recipes)

    def loss(self, recipe: Recipe) -> float:
        """A run that diverged is the worst."""
        loss = self.results[recipe]["loss"]
        return math.inf if math.isnan(loss) else loss

    def search(self, layers: int, most: int = MOST_RATES) -> dict[str, Recipe] | None:
        """Each variant's best run, of at most so many.

        The rate is halved or doubled until both sides are worse.
        """
        plain = Recipe(layers, self.width, None, FIRST_RATE, self.search_steps, 0)
        variants = {
            PLAIN: plain,
            WIDER: replace(plain, width=equal_width(layers, self.width)),
            RLS: replace(plain, rule="rls"),
            DELTA: replace(plain, rule="delta"),
        }
        tried: dict[str, list[Recipe]] = {name: [] for name in variants}
        best, following = None, variants
        for _ in range(most):
            if not self._finish(list(following.values())):
                break
            for name, recipe in following.items():
                tried[name].append(recipe)
            best = {name: min(runs, key=self.loss) for name, runs in tried.items()}
            beside = [
                (name, replace(r, lr=r.lr * by)) for by in (2, 0.5) for name, r in best.items()
            ]
            following = {name: recipe for name, recipe in beside if recipe not in tried[name]}
        return best

    def repeated(self, layers: int, seed: int) -> dict[str, Recipe] | None:
        """The variants at their best rates, and the memory again on a schedule that ends sooner."""
        if (best := self.search(layers)) is None:
            return None
        timed = [replace(best[name], steps=TIMED_STEPS) for name in (PLAIN, RLS)]
        if not self._finish(timed):
            return None
        plain, memory = (self.results[recipe]["seconds"] for recipe in timed)
        runs = {name: replace(r, steps=self.steps, seed=seed) for name, r in best.items()}
        runs[SHORTER] = replace(runs[RLS], steps=max(1, round(self.steps * plain / memory)))
        return runs if self._finish(list(dict.fromkeys(runs.values()))) else None

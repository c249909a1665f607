"""Short runs of the `austen` config, which take turns so that their seconds can be compared."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch import Tensor

import td_core as td
from data_modules import TextSource, TokenDataModule
from td_lightning import LanguageModel
from td_lightning.cli import configs
from td_lightning.training.trainer import TRAINER_DEFAULTS

CONFIG = configs.read(configs.locate("austen"))
TURNS = 12  # Each run is cut into this many, and its curve has a point for each.
SCORED_EVERY = 4  # Of the validation windows.


@dataclass(frozen=True)
class Recipe:
    """What one run changes in the config. ``rule`` is the memory's, if it has one."""

    layers: int
    width: int
    rule: str | None
    lr: float
    steps: int
    seed: int

    def backbone(self) -> dict[str, Any]:
        memory = self.rule and {"rule": self.rule}
        own = {"d_model": self.width, "n_layers": self.layers, "memory": memory}
        return CONFIG["model"]["init_args"]["backbone"] | own

    def task(self) -> LanguageModel:
        own = {"backbone": self.backbone(), "lr": self.lr}
        return LanguageModel(**CONFIG["model"]["init_args"] | own)


def open_text(path: str) -> TokenDataModule:
    return TokenDataModule(**CONFIG["data"]["init_args"] | {"source": TextSource(path)})


def equal_width(layers: int, width: int) -> int:
    """The least multiple of 8 at which a plain stack has the parameters of one with the memory."""

    def size(width: int, rule: str | None) -> int:
        with torch.device("meta"):
            model = td.build({"model": Recipe(layers, width, rule, 0, 0, 0).backbone()})
        return sum(weight.numel() for weight in model.parameters())

    wanted = size(width, "rls")
    return next(wider for wider in count(width // 8 * 8 + 8, 8) if size(wider, None) >= wanted)


class Trainee:
    """The steps that `td fit` would take, less its logs and checkpoints."""

    def __init__(self, recipe: Recipe, data: TokenDataModule) -> None:
        self.recipe, self.data, self.task = recipe, data, recipe.task()
        torch.manual_seed(recipe.seed)
        self.task.build(data)
        self.optimiser = self.task.configure_optimizers()
        loader = data.train_dataloader()
        loader.seed = recipe.seed
        self.batches: Iterator[dict[str, Tensor]] = chain.from_iterable(repeat(loader))
        self.done, self.seconds = 0, 0.0
        self.curve: list[tuple[int, float, float]] = []  # steps, seconds, mean training loss
        # Loading the kernels is no part of a run's time.
        self._loss(data.batch("train", [0])).backward()
        self.optimiser.zero_grad()

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        return self.task.losses(self.task.answer(batch), batch)[batch["targets"] >= 0].mean()

    def train_to(self, stop: int) -> None:
        schedule, losses, start = self.task.optimisation, [], time.process_time()
        for batch in islice(self.batches, stop - self.done):
            schedule.apply(self.optimiser, schedule.factor(self.done, self.recipe.steps))
            (loss := self._loss(batch)).backward()
            limit = TRAINER_DEFAULTS["gradient_clip_val"]
            # In the optimiser's order, as Lightning takes them, so that the norm rounds alike.
            groups = (group["params"] for group in self.optimiser.param_groups)
            torch.nn.utils.clip_grad_norm_(chain.from_iterable(groups), limit)
            self.optimiser.step()
            self.optimiser.zero_grad()
            losses.append(loss.item())
            self.done += 1
        self.seconds += time.process_time() - start
        if losses:
            self.curve.append((self.done, self.seconds, sum(losses) / len(losses)))

    @torch.no_grad()
    def result(self) -> dict[str, Any]:
        batch = self.data.batch("val", range(0, self.data.size("val"), SCORED_EVERY))
        self.task.eval()
        return {
            "recipe": asdict(self.recipe),
            "parameters": sum(weight.numel() for weight in self.task.parameters()),
            "loss": self._loss(batch).item(),
            "seconds": self.seconds,
            "curve": self.curve,
        }


def train_together(recipes: Sequence[Recipe], data: TokenDataModule) -> list[dict[str, Any]]:
    """Each one's result. Whatever else the machine does meanwhile slows them all alike."""
    trainees = [Trainee(recipe, data) for recipe in recipes]
    for turn in range(1, TURNS + 1):
        for trainee in trainees:
            trainee.train_to(trainee.recipe.steps * turn // TURNS)
    return [trainee.result() for trainee in trainees]

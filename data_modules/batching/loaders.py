"""Which items each rank sees and in what order, and the loaders that take them to its device."""

import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from data_modules.batching.draws import seeded
from data_modules.utils import permutation

Batch = dict[str, Tensor]
_AHEAD = 2
# A step reads these on the host, to choose a model and to seed what is hidden.
_ON_THE_HOST = ("block", "layout", "sizes", "start")


@dataclass(frozen=True)
class Shards:
    """Cuts an order of ``n`` samples into global batches, and gives one rank its part of each.

    No sample is repeated or dropped, and all ranks get as many parts, so that their collectives
    pair up. A part of the last batch may therefore be empty.
    """

    n: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return math.ceil(self.n / (self.batch_size * self.world_size))

    def part(self, order: Tensor, i: int) -> Tensor:
        """This rank's part of global batch ``i``."""
        size = self.batch_size * self.world_size
        return order[i * size : (i + 1) * size].tensor_split(self.world_size)[self.rank]


@dataclass
class _Batches(Dataset[Batch]):
    """One pass, with whole batches as its items."""

    fetch: Callable[[Tensor], Batch]
    shards: Shards
    order: Tensor
    seed: tuple[int, ...] | None  # of this pass, for a source that may draw random numbers

    def __getitem__(self, i: int) -> Batch:
        # A copy, or each batch's index would keep the whole order alive, and ship it when pickled.
        items = self.shards.part(self.order, i).clone()
        with nullcontext() if self.seed is None else seeded(*self.seed, self.shards.rank, i):
            return self.fetch(items)


def _outlive_sigterm(worker: int) -> None:
    """Let only its parent end a worker: a job that is told to stop must first save its place."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also goes to the whole group.
    signal.signal(getattr(signal, "SIGUSR1", signal.SIGINT), signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    # For threads that began before the mask was set.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


class Loader:
    """Serves one rank's batches in order, each from a single call of ``fetch(indices)``.

    It is no ``DataLoader``, so Lightning neither wraps it in a padding sampler nor rebuilds it.
    If ``fetch`` may be ``random``, each call is seeded from its place, whichever process makes it.
    """

    def __init__(
        self,
        fetch: Callable[[Tensor], Batch],
        shards: Shards,
        num_workers: int,
        random: bool = False,
    ) -> None:
        self.fetch, self.shards, self.num_workers, self.random = fetch, shards, num_workers, random

    @property
    def dataset(self) -> range:
        """The items of a pass. Lightning's batch size finder stops at their number."""
        return range(self.shards.n)

    def _batches(self, order: Tensor) -> _Batches:
        return _Batches(self.fetch, self.shards, order, self._pass_seed() if self.random else None)

    def _pass_seed(self) -> tuple[int, ...]:
        return ()  # Every evaluation sees the same draws, so that its scores compare.

    def __len__(self) -> int:
        return len(self.shards)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._serve(torch.arange(self.shards.n))

    def _serve(self, order: Tensor, skip: int = 0) -> Iterator[Batch]:
        batches, numbers = self._batches(order), range(skip, len(self))
        if not self.num_workers:
            return map(batches.__getitem__, numbers)
        workers = DataLoader(
            batches,
            sampler=numbers,
            batch_size=None,
            num_workers=self.num_workers,
            worker_init_fn=_outlive_sigterm,
            pin_memory=torch.cuda.is_initialized(),
            # Its own, or starting the workers would advance the generator that dropout uses.
            generator=torch.Generator(),
        )
        return iter(workers)


class TrainingLoader(Loader):
    """Serves a new order on each pass, and can take up a pass where it was left.

    If ``n_items`` is more than a pass holds, one order of them all is spread over several passes.
    For a GPU the batches are pinned, and with ``any_thread`` they are also read ahead.
    """

    def __init__(
        self,
        fetch: Callable[[Tensor], Batch],
        shards: Shards,
        num_workers: int,
        seed: int,
        trainer: Trainer | None = None,
        n_items: int | None = None,
        any_thread: bool = False,
        random: bool = False,
        arrange: Callable[[Tensor, Shards, tuple[int, ...]], Tensor] | None = None,
    ) -> None:
        super().__init__(fetch, shards, num_workers, random)
        self.arrange = arrange
        self.seed, self.trainer, self.n_items = seed, trainer, n_items or shards.n
        self.any_thread = any_thread
        self.epoch, self.served = 0, 0
        self._restored = False

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so this runs at the first batch: Lightning calls iter() before it has
        # restored its counters.
        self.epoch, self.served = self._position()
        self._restored = False
        size = self.shards.n
        cycle, turn = divmod(self.epoch, self.n_items // size)
        order = permutation(self.n_items, self.seed, cycle)[turn * size : (turn + 1) * size]
        if self.arrange is not None:
            order = self.arrange(order, self.shards, self._pass_seed())
        for batch in self._serve(order, skip=self.served):
            self.served += 1
            yield batch

    def _serve(self, order: Tensor, skip: int = 0) -> Iterator[Batch]:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if device.type in ("cpu", "mps"):  # They share the memory of the host.
            return super()._serve(order, skip)
        if self.num_workers:
            return map(Outgoing, super()._serve(order, skip))
        batches, each = self._batches(order), read_ahead if self.any_thread else map
        return map(Outgoing, each(lambda i: pinned(batches[i], device), range(skip, len(self))))

    @property
    def place(self) -> tuple[int, ...]:
        """Where in the run the latest batch lies: a seed that a resumed run has too."""
        return *self._pass_seed(), self.shards.rank, self.served

    def _pass_seed(self) -> tuple[int, ...]:
        return self.seed, self.epoch + 1

    def _position(self) -> tuple[int, int]:
        """The epoch of the pass that begins, and how many of its batches are already done."""
        trainer: Any = self.trainer
        if trainer is not None and trainer.train_dataloader is self and trainer.training:
            # Lightning's count decides when the epoch ends, so the order follows it. Its epoch
            # number does not serve: that also advances when max_steps stops a run mid-epoch.
            batches = trainer.fit_loop.epoch_loop.batch_progress
            done = batches.current.ready
            epoch = (batches.total.ready - done) // int(trainer.num_training_batches)
            return 0 if trainer.overfit_batches else epoch, done
        if self._restored and self.served < len(self):
            return self.epoch, self.served
        return self.epoch + (self.served > 0), 0

    def state_dict(self) -> dict[str, Any]:
        """The seed of the order, and the place in it."""
        return {"seed": self.seed, "epoch": self.epoch, "served": self.served}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass continue from ``state``."""
        self.seed, self.epoch, self.served = state["seed"], state["epoch"], state["served"]
        self._restored = True


class Outgoing(dict[str, Tensor]):
    """A batch bound for another device. Lightning moves it by calling ``to``."""

    def to(self, device: torch.device) -> dict[str, Tensor]:
        """Start the copies, and do not wait for them."""
        return {
            key: x if key in _ON_THE_HOST else x.to(device, non_blocking=True)
            for key, x in self.items()
        }


def pinned(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """``batch`` in page-locked memory, from which ``device`` copies by itself."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # Or a new thread would open a context on the first GPU.
        return {
            key: x if key in _ON_THE_HOST else x.contiguous().pin_memory()
            for key, x in batch.items()
        }


def read_ahead(
    read: Callable[[int], dict[str, Tensor]], numbers: Iterable[int]
) -> Iterator[dict[str, Tensor]]:
    """``map(read, numbers)``, with the next few being read by another thread."""
    waiting: deque[Future[dict[str, Tensor]]] = deque()
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        for number in numbers:
            waiting.append(thread.submit(read, number))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

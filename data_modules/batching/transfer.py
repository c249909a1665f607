"""Getting training batches to a GPU while it computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_AHEAD = 2
# A step reads these on the host, to choose a block's model and to seed what is hidden.
_ON_THE_HOST = ("block", "start")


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
        return {key: x.contiguous().pin_memory() for key, x in batch.items()}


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

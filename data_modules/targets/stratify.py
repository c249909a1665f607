"""A random split in which each class is shared out as the samples are."""

from collections.abc import Sequence

import numpy as np


def stratified(keys: np.ndarray, labels: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Each sample's part: 0 for training, 1 for validation, 2 for test, 3 for none of them.

    The parts have exactly their ``sizes``. As far as those allow, a class's first sample goes to
    training, its second to test and its third to validation. Within a class the parts follow
    ``keys``, so that added samples move few others.

    Args:
        keys: A distinct random number per sample.
        labels: Each sample's class number, or -1 for none.
        sizes: The number of samples in each of the four parts.
    """
    parts = np.zeros(len(keys), np.int64)
    left = np.lexsort((-keys, labels))  # by class, each with its highest key first
    for part in (3, 2, 1):
        _, starts, counts = np.unique(labels[left], return_index=True, return_counts=True)
        count = counts.repeat(counts)
        taken = np.arange(len(left)) - starts.repeat(counts)  # from its class, before this sample
        # Taking samples in this order takes the same share of every class.
        order = (taken + 0.5) / count
        remaining, labelled = count - taken - 1, labels[left] >= 0
        first = labelled & (taken == 0) & (part != 3)
        # Each class's first sample comes early, and those that the other parts need come late.
        order -= first
        order += 2 * (labelled & ~first) * (np.count_nonzero(sizes[:part]) - remaining).clip(0)
        order += 8 * (labelled & (remaining == 0) & (sizes[0] > 0))
        chosen = np.lexsort((-keys[left], order))[: sizes[part]]
        parts[left[chosen]] = part
        left = np.delete(left, chosen)
    return parts

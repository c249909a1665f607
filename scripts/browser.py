"""Headless Chromium on the viewer's pages, for its tests, its benchmark and its picture."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)

# Left alone, Chromium calls its maker's hosts as it starts.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

_CENTRE_OF_CELL = """([part, position]) => {
  const { x, y, roles, panels } = viewer[part];
  const box = panels[position[roles.panels] ?? 0].canvas.getBoundingClientRect();
  const share = ({ axis, start, count }) => ((position[axis] ?? 0) - start + 0.5) / count;
  return [box.left + share(x) * box.width, box.top + share(y) * box.height];
}"""


@contextmanager
def chromium() -> Iterator[Browser]:
    """The Chromium on the PATH, started headless."""
    if CHROMIUM is None:
        raise FileNotFoundError("There is no chromium on the PATH. Install it first.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def centre_of(page: Page, position: Sequence[int], part: str = "lattice") -> tuple[float, float]:
    """Where on the screen the ``lattice`` or ``time`` picture draws ``position``."""
    x, y = page.evaluate(_CENTRE_OF_CELL, [part, list(position)])
    return x, y

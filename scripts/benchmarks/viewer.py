"""How long the viewer's page keeps its user waiting, in headless Chromium with no GPU.

Each action is timed inside the page, from the event to the frame after it, so the least possible
wait is one frame. Lattices alternate, and each is set beside a small one in the same run.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from playwright.sync_api import Page

import td_core as td
from scripts.browser import chromium

WAIT = """async (action) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const choose = (share) => viewer.choose(Math.floor(viewer.lattice.cells.count * share), 0);
  const slider = document.querySelector(".slider input");
  if (action === "slider" && !slider) return null;
  await frame();
  if (action === "load") return performance.now();
  const start = performance.now();
  ({
    "first click": () => choose(0.4321),
    "next click": () => choose(0.6789),
    layer: () => byId("layers").children[5].click(),
    slider: () => (slider.stepDown(), slider.dispatchEvent(new Event("input"))),
    zoom: () => byId("zoom-in").click(),
  })[action]();
  await frame();
  return performance.now() - start;
}"""
ACTIONS = ("load", "first click", "next click", "layer", "slider", "zoom")


def lattices(quick: bool) -> dict[str, td.Lattice]:
    side, edge, n = (60, 15, 500) if quick else (1000, 100, 50_000)
    wide = (5000, 5000, 100)
    return {
        "small": td.Lattice((10, 10, 10)),
        "plane": td.Lattice((side, side)),
        "cube": td.Lattice((edge, edge, edge)),
        "holed plane": td.Lattice((side, side), valid=torch.rand(side, side) < 0.7),
        "scattered": td.Lattice.from_coords((torch.rand(n, 3) * torch.tensor(wide)).long(), wide),
    }


def waits(page: Page, path: Path) -> dict[str, float]:
    """Milliseconds for each action that the page at ``path`` offers."""
    page.goto(path.as_uri())
    measured = {action: page.evaluate(WAIT, action) for action in ACTIONS}
    return {action: wait for action, wait in measured.items() if wait is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small lattices, one round")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    cases = lattices(quick)
    seen: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        paths = {
            name: td.viz.show(
                td.GRU(8, 12, lattice, absent="skip"), Path(folder, f"{name}.html"), open=False
            )
            for name, lattice in cases.items()
        }
        sizes = {name: path.stat().st_size for name, path in paths.items()}
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        for _ in range(1 if quick else 7):
            for name, path in paths.items():
                for action, milliseconds in waits(page, path).items():
                    seen[name, action].append(milliseconds)

    medians = {key: statistics.median(values) for key, values in seen.items()}
    print("Median milliseconds with 12 layers, and the ratio to the small lattice\n")
    print(f"| lattice | cells | page | {' | '.join(ACTIONS)} |\n{'|---' * (3 + len(ACTIONS))}|")
    for name, lattice in cases.items():
        row = [" x ".join(map(str, lattice.shape)), f"{lattice.n_valid:,}"]
        row.append(f"{math.ceil(sizes[name] / 1000):,} kB")
        for action in ACTIONS:
            wait = medians.get((name, action))
            row.append(
                "" if wait is None else f"{wait:.0f} ({wait / medians['small', action]:.1f}x)"
            )
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

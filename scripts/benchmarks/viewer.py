"""What each action costs the viewer's page, in headless Chromium with no GPU.

The cost is the CPU time of the page's main thread, from the event to the frame after it, which a
busy machine does not lengthen. Lattices alternate, and each is set beside a small one in one run.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from playwright.sync_api import Browser

import td_core as td
from scripts.browser import chromium

ACT = """async (action) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const choose = (share) => viewer.choose(Math.floor(viewer.lattice.cells.count * share), 0);
  const slider = document.querySelector(".slider input");
  if (action === "slider" && !slider) return false;
  ({
    load: () => {},
    "first click": () => choose(0.4321),
    "next click": () => choose(0.6789),
    layer: () => byId("layers").children[5].click(),
    slider: () => (slider.stepDown(), slider.dispatchEvent(new Event("input"))),
    zoom: () => byId("zoom-in").click(),
  })[action]();
  await frame();
  return true;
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


def costs(browser: Browser, path: Path) -> dict[str, float]:
    """Milliseconds for each action that the page at ``path`` offers."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(path.as_uri())
    measured, before = {}, 0.0
    for action in ACTIONS:
        offered = page.evaluate(ACT, action)
        metrics = session.send("Performance.getMetrics")["metrics"]
        spent = 1000 * next(each["value"] for each in metrics if each["name"] == "TaskDuration")
        if offered:
            measured[action] = spent - before
        before = spent
    page.close()
    return measured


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
        for _ in range(1 if quick else 5):
            for name, path in paths.items():
                for action, milliseconds in costs(browser, path).items():
                    seen[name, action].append(milliseconds)

    medians = {key: statistics.median(values) for key, values in seen.items()}
    print("Median CPU milliseconds with 12 layers, and the ratio to the small lattice\n")
    print(f"| lattice | cells | page | {' | '.join(ACTIONS)} |\n{'|---' * (3 + len(ACTIONS))}|")
    for name, lattice in cases.items():
        row = [" x ".join(map(str, lattice.shape)), f"{lattice.n_valid:,}"]
        row.append(f"{math.ceil(sizes[name] / 1000):,} kB")
        for action in ACTIONS:
            cost = medians.get((name, action))
            row.append(
                "" if cost is None else f"{cost:.0f} ({cost / medians['small', action]:.1f}x)"
            )
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

"""Redraw docs/images/flights-lattice.png. Run it as `python -m scripts.draw_flights`."""

import tempfile
from pathlib import Path

import td_core as td
from data_modules import TableSource
from scripts.browser import centre_of, chromium

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "flights-lattice.png"
ROUTE = {"origin": "JFK", "carrier": "B6", "dest": "MCO"}
INPUT = {"origin": "LGA", "carrier": "DL", "dest": "DEN"}


def main() -> None:
    lattice = TableSource(
        "example://flights", axes=list(ROUTE), time="date", targets=["flights"]
    ).lattice
    model = td.MambaND(32, 7, lattice, d_state=8, absent="skip")
    cell, other = (
        [lattice.positions(axis, label)[0] for axis, label in route.items()]
        for route in (ROUTE, INPUT)
    )
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = td.viz.show(model, Path(folder, "flights.html"), open=False, n_steps=28)
        page = browser.new_page(
            viewport={"width": 1440, "height": 900},
            color_scheme="dark",
            reduced_motion="reduce",  # This holds the sweep still, halfway along its axis.
        )
        page.goto(path.as_uri())
        page.mouse.click(*centre_of(page, cell))
        page.keyboard.down("Shift")
        page.mouse.click(*centre_of(page, other))
        page.mouse.move(0, 0)
        page.evaluate("document.activeElement.blur()")
        page.locator("html").screenshot(path=PICTURE)
    print(f"Wrote {PICTURE}: {PICTURE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

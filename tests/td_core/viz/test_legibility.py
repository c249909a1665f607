"""Labels that can be told apart, and text that can be read."""

import random

import pytest
import torch

import td_core as td
from tests.td_core.viz.support import PLAN, SHOPS, slow, texts, type_cell

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
both_screens = pytest.mark.parametrize("screen", [slow("desktop"), "phone"])

LONG = "Northern regional distribution centre of the holding company"
ALIKE = {
    "end": lambda i: f"{LONG}, bay {i}",
    "middle": lambda i: f"{LONG} {i} {LONG}",
    "both ends": lambda i: f"{'AB'[i % 2]} {LONG} {i // 2}",
    "length": lambda i: "x" * (90 + i),
}
# Text that sticks out of the stage or of a box that clips it, or that lies on other text.
HIDDEN_TEXT = """() => {
  const stage = byId("stage").getBoundingClientRect(), seen = [], faults = [];
  const all = ".ticks span, .panel h3 > *, .panel h4, .slider > span, output, .name, .short";
  for (const label of document.querySelectorAll(all)) {
    if (!label.textContent || !label.checkVisibility()) continue;
    const range = new Range();
    range.selectNodeContents(label);
    const box = range.getBoundingClientRect();
    const overlap = (other) => Math.min(
      Math.min(box.right, other.right) - Math.max(box.left, other.left),
      Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top));
    const spills = label.matches(".short") && label.scrollWidth > label.clientWidth;
    const outside = box.left < stage.left || box.right > stage.right;
    const collides = seen.some((other) => overlap(other) > 2);
    if (spills || outside || collides) faults.push(label.textContent);
    seen.push(box);
  }
  return faults;
}"""
# Each text, with its colour and the backgrounds behind it, the nearest first.
COLOURS = """() => {
  const found = [];
  for (const own of document.body.querySelectorAll("*")) {
    const text = [...own.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE)
      .map((node) => node.data).join("").trim();
    const shown = own.matches("select, input:not([type])") ? own.value : text;
    if (!own.checkVisibility() || !(shown || own.placeholder)) continue;
    const style = getComputedStyle(own, shown ? null : "::placeholder"), behind = [];
    for (let at = own; at; at = at.parentElement) {
      if (getComputedStyle(at).opacity !== "1") throw new Error("Opacity is not accounted for.");
      behind.push(getComputedStyle(at).backgroundColor);
    }
    const numbers = (colour) => colour.match(/[\\d.]+/g).map(Number);
    found.push([shown || own.placeholder, ...[style.color, ...behind].map(numbers)]);
  }
  return found;
}"""


def distinct(words, count):
    return len(words) == len(set(words)) == count


@both_screens
@pytest.mark.parametrize("kind", [kind if kind == "end" else slow(kind) for kind in ALIKE])
def test_alike_labels_can_be_told_apart(view, kind):
    shape = (3, 3, 6, 8)
    names = [f"{LONG.replace(' ', '_')}_{i}" for i in range(4)]
    labels = [[ALIKE[kind](i) for i in range(size)] for size in shape]
    page = view(td.GRU(4, 8, td.Lattice(shape, names, labels=labels)))
    page.select_option("#panels", "1")
    assert distinct(texts(page, ".panel:last-child .ticks.down span"), 6)
    assert distinct(texts(page, ".panel:last-child .ticks.across span"), 8)
    assert distinct(texts(page, ".panel h3 b"), 3)
    assert distinct(texts(page, ".panel:last-child h4"), 2)
    assert distinct(texts(page, "#cell .name"), 4)
    assert distinct(texts(page, "#columns option"), 4)
    assert len(set(texts(page, "#layers bdi"))) == 4
    on_slider, in_box = [], []
    for position in range(3):
        page.evaluate(
            "(at) => viewer.choose(viewer.lattice.cells.find([at, 0, 0, 0]), 0)", position
        )
        on_slider += texts(page, ".slider output")
        in_box.append(texts(page, "#cell .short")[0] or labels[0][position])
    assert distinct(on_slider, 3)
    assert distinct(in_box, 3)
    assert page.evaluate(HIDDEN_TEXT) == []


@pytest.mark.full
def test_free_width_goes_to_labels_before_names(view):
    labels = [[ALIKE["end"](i) for i in range(size)] for size in (2, 2, 3, 4)]
    names = [f"{LONG} {LONG} {LONG} {i}" for i in range(4)]
    page = view(td.GRU(4, 8, td.Lattice((2, 2, 3, 4), names, labels=labels)))
    assert texts(page, ".panel h3 b") == labels[1]
    assert texts(page, ".slider output") == labels[0][:1]
    assert "…" in page.inner_text(".slider > span")
    page.select_option("#panels", "none")
    assert texts(page, ".ticks.down span") == labels[2]


def test_short_forms_fit_and_differ(view):
    page, pick = view(td.GRU(4, 2)), random.Random(0)
    words = ["north", "northern", "depot", "0001", "0002", "é", "東京都", "👩‍👩‍👧", "a", "aa", "-"]
    sets = [
        sorted({" ".join(pick.choices(words[: 2 + i], k=pick.randint(1, 9))) for _ in range(25)})
        for i in range(10)
    ]
    fitted = """(sets) => sets.flatMap((texts) => [45, 90, 160].map((width) => {
      const shortener = new Shortener(texts, true);
      const shorts = texts.map((_, i) => shortener.fit(i, width, 11));
      return [shorts, shorts.every((short) => textWidth(short, 11) <= width)];
    }))"""
    for shorts, fit in page.evaluate(fitted, sets):
        assert fit
        assert len(set(shorts)) == len(shorts), shorts


@both_screens
@pytest.mark.parametrize("labelled", [slow(False), True])
def test_the_chosen_labels_are_always_drawn(view, labelled):
    word = (lambda i: f"c{i}") if labelled else str
    labels = [[word(i) for i in range(n)] for n in (300, 400)] if labelled else None
    page = view(td.GRU(4, 5, td.Lattice((300, 400), time=True, labels=labels)), n_steps=500)
    for step, row, column in [(499, 299, 399), (1, 101, 199), (333, 7, 0)]:
        words = [str(step), word(row), word(column)]
        type_cell(page, words)
        assert texts(page, ".ticks .chosen") == words
        assert page.evaluate(HIDDEN_TEXT) == []
    page.evaluate("Object.assign(viewer.lattice, { zoom: 8, centre: [250, 250] }).draw()")
    assert texts(page, ".ticks .chosen.before") == words[1:]
    assert page.evaluate(HIDDEN_TEXT) == []


def contrast(colour, *backgrounds):
    """WCAG 2's ratio for a text of ``colour``. Each is ``[r, g, b]`` with an optional alpha."""

    def luminance(layers):
        mixed = torch.zeros(3)
        for red, green, blue, *alpha in reversed(layers):
            mixed = mixed.lerp(torch.tensor([red, green, blue]) / 255, float(*alpha or [1]))
        linear = torch.where(mixed <= 0.04045, mixed / 12.92, ((mixed + 0.055) / 1.055) ** 2.4)
        return float(linear @ torch.tensor([0.2126, 0.7152, 0.0722]))

    dark, light = sorted([luminance([colour, *backgrounds]), luminance(backgrounds)])
    return (light + 0.05) / (dark + 0.05)


def test_contrast_is_computed_as_wcag_does():
    assert contrast([0, 0, 0], [0, 0, 0, 0], [255, 255, 255]) == pytest.approx(21)
    assert contrast([119] * 3, [255] * 3) < 4.5 < contrast([118] * 3, [255] * 3)


@both_screens
def test_all_text_meets_wcag_aa(view):
    backbone = {"kind": "gru", "d_model": 4, "lattice": SHOPS, "plan": PLAN * 6}
    page = view(td.build({"model": backbone, "readout": "per_cell"}))
    seen = set()

    def check():
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            for text, *colours in page.evaluate(COLOURS):
                seen.add(text)
                assert contrast(*colours) >= 4.5, (text, theme, colours)

    check()
    type_cell(page, ["3", "south", "rye"])
    page.check("#pick-input")
    type_cell(page, ["", "west", "oat"], "source")
    page.locator("#lattice canvas").hover()
    check()
    page.keyboard.press("Backspace")
    page.keyboard.press("Backspace")
    page.keyboard.press("Backspace")
    page.keyboard.type("t")
    page.keyboard.press("ArrowUp")
    check()
    assert {"24", "any", "absent", "item has no “t”.", "No layer sweeps store forward."} <= seen

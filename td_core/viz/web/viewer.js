// The page: one chosen cell and one current layer, shown by the pictures and the plan.

const SECONDS_PER_LAYER = 3.2;

class Viewer {
  constructor(scene) {
    this.scene = scene;
    const nLayers = scene.layers.length;
    const steps = new Cells([{ name: "time", size: Math.max(scene.steps, 1), labels: null }], null);
    const room = () => {
      const above = byId("lattice").getBoundingClientRect().top + scrollY;
      return Math.max(320, innerHeight - above - byId("sliders").offsetHeight - 140);
    };
    this.lattice = new Picture(byId("lattice"), new Cells(scene.axes, scene.coords), nLayers, room,
      (cell) => this.choose(cell, this.step));
    this.time = new Picture(byId("time"), steps, nLayers, () => 0,
      (step) => this.choose(this.cell, step));
    this.pictures = [this.time, this.lattice];
    this.cell = this.lattice.cells.count >> 1;
    this.step = steps.count - 1;
    this.counts = null;
    this.plan = new PlanList(scene, (k) => {
      this.play(false);
      this.showLayer(k);
    });
    this.controls = new AxisControls(this.lattice);
    this.fillText();
    this.addCellInputs();
    this.listen();
    this.draw();
    this.showLayer(1);
    this.play(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  }

  fillText() {
    const { title, facts, warnings, notes, steps, axes } = this.scene;
    document.title = byId("title").textContent = title;
    for (const [id, lines] of Object.entries({ facts, warnings, notes })) {
      byId(id).append(...lines.map((line) => element("li", line)));
    }
    byId("time").hidden = !steps;
    byId("space").hidden = !axes.length;
    document.querySelector(".heading").lastChild.textContent = axes.length ? "Cells" : "Steps";
  }

  /** A box per axis, which shows the chosen cell and takes another by its labels. */
  addCellInputs() {
    const boxes = ({ cells }) => cells.axes.map((axis) => {
      const input = Object.assign(element("input"), { spellcheck: false, placeholder: "–" });
      input.onkeydown = (event) => event.key === "Enter" && this.chooseTyped();
      styled(input, { width: clamp(8 * longestLabel(axis) + 24, 60, 160) });
      byId("cell").append(element("label", element("span", axis.name), input));
      return input;
    });
    this.inputs = { time: this.scene.steps ? boxes(this.time) : [], lattice: boxes(this.lattice) };
  }

  chooseTyped() {
    const found = { time: this.step, lattice: this.cell };
    for (const [part, inputs] of Object.entries(this.inputs)) {
      const { cells } = this[part], position = cells.position(found[part]);
      for (const [axis, { value }] of inputs.entries()) {
        if (value === "") continue;
        position[axis] = positionOf(cells.axes[axis], value);
        if (position[axis] < 0) return this.answer(`${cells.axes[axis].name} has no “${value}”.`);
      }
      if (inputs.length) found[part] = cells.find(position);
    }
    if (found.lattice < 0) return this.answer("That cell is absent.");
    this.lattice.chosen = -1; // Typing the chosen cell again brings it back into view.
    this.choose(found.lattice, found.time);
  }

  /** Trace what can influence `cell` at `step`. */
  choose(cell, step) {
    const { layers } = this.scene, first = this.counts === null;
    Object.assign(this, { cell, step, counts: this.counts ?? {} });
    for (const [part, chosen] of Object.entries({ lattice: cell, time: step })) {
      const picture = this[part], { cells } = picture, position = cells.position(chosen);
      this.inputs[part].forEach((input, axis) => (input.value = cells.label(axis, position[axis])));
      if (chosen === picture.chosen) continue;
      picture.choose(chosen, depthsFrom(cells, layers, chosen));
      picture.draw();
      this.counts[part] = reachedCounts(picture.depths, layers.length);
    }
    const counted = this.scene.axes.length ? "lattice" : "time";
    this.plan.showCounts(this.counts[counted], this[counted].cells.count);
    // The first choice shows the whole field, and later ones keep the layer being studied.
    if (first) {
      this.play(false);
      this.showLayer(layers.length);
    } else {
      this.report();
    }
  }

  showLayer(k) {
    this.layer = k;
    for (const picture of this.pictures) picture.showLayer(k, this.scene.layers[k - 1].sweeps);
    this.plan.showLayer(k);
    this.report();
  }

  report() {
    this.controls.update();
    const { axes, steps } = this.scene;
    if (!this.counts) {
      return this.answer(`Click a ${axes.length ? "cell" : "step"} to see what can influence it.`);
    }
    const share = (part, noun) =>
      `${grouped(this.counts[part][this.layer])} of ${grouped(this[part].cells.count)} ${noun}`;
    const parts = [axes.length && share("lattice", "cells"), steps && share("time", "steps")];
    const seen = parts.filter(Boolean).join(", at ");
    this.answer(`After layer ${this.layer}, it sees `, element("b", seen));
  }

  answer(...content) {
    byId("answer").replaceChildren(...content);
  }

  play(on) {
    clearInterval(this.timer);
    this.timer = on ? setInterval(() => this.advance(), 1000 * SECONDS_PER_LAYER) : null;
    byId("play").textContent = on ? "Pause" : "Play";
  }

  advance() {
    this.showLayer((this.layer % this.scene.layers.length) + 1);
  }

  draw() {
    for (const picture of this.pictures) picture.draw();
  }

  listen() {
    byId("play").onclick = () => {
      this.play(this.timer === null);
      if (this.timer !== null) this.advance();
    };
    byId("zoom-in").onclick = () => this.lattice.zoomBy(2);
    byId("zoom-out").onclick = () => this.lattice.zoomBy(0.5);
    byId("theme").onclick = () => {
      const style = document.documentElement.style;
      const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
      style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
    };
    // The stage's width also changes when the page gains a scroll bar, which is no resize.
    let drawnFor = `${byId("stage").clientWidth} ${innerHeight}`;
    const refit = () => {
      const room = `${byId("stage").clientWidth} ${innerHeight}`;
      if (room !== drawnFor) this.draw();
      drawnFor = room;
    };
    addEventListener("resize", refit);
    new ResizeObserver(() => requestAnimationFrame(refit)).observe(byId("stage"));
  }
}

/** The position that `typed` names: a label, or a number on an axis that has none. Else -1. */
function positionOf({ labels, size }, typed) {
  if (labels) return labels.indexOf(labels.includes(typed) ? typed : typed.trim());
  return /^\s*\d+\s*$/.test(typed) && Number(typed) < size ? Number(typed) : -1;
}

const viewer = new Viewer(JSON.parse(byId("scene").textContent));

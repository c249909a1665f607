// One drawing of some cells: its panels and labels, zooming and panning, pointing and clicking.

const LARGEST_CELL = 44;
const ZOOMED_CELL = 28;
const PANEL_TITLE = 24;

class Picture {
  /** `onPick(cell)` is called on a click, and `height()` gives the pixels available. */
  constructor(root, cells, nLayers, height, onPick) {
    Object.assign(this, { root, cells, nLayers, height, onPick });
    this.roles = defaultRoles(cells.axes);
    // Any one slice of a scattered lattice is nearly empty, so its slices start laid together.
    this.scattered = cells.count < cells.gridSize / 200;
    this.slice = cells.position(0);
    this.overlaid = cells.axes.map(() => this.scattered);
    this.centre = cells.axes.map(({ size }) => size / 2);
    this.zoom = 1;
    this.chosen = -1;
    this.depths = new Uint16Array(cells.count).fill(NEVER);
    this.layer = 0;
    this.sweeps = [];
    this.listen();
  }

  /** The axes that are not drawn. */
  get sliderAxes() {
    return [...this.cells.axes.keys()].filter((axis) => !Object.values(this.roles).includes(axis));
  }

  size(role) {
    return this.cells.axes[this.roles[role]]?.size ?? 1;
  }

  /** Mark `cell`, whose field is `depths`, and bring it into view. */
  choose(cell, depths) {
    Object.assign(this, { chosen: cell, depths, slice: this.cells.position(cell) });
    for (const { axis, start, count } of [this.x, this.y]) {
      const at = this.slice[axis];
      if (at < start || at >= start + count) this.centre[axis] = at + 0.5;
    }
  }

  /** Settle the part of each drawn axis that shows, as `x` and `y`. */
  measure() {
    const nx = this.size("columns"), ny = this.size("rows"), panels = this.size("panels");
    // A short list of labels is worth some scrolling.
    const least = Math.max(22, this.cells.axes[this.roles.rows]?.labels && ny <= 32 ? 10 * ny : 0);
    const room = this.height();
    this.gutter = clamp(7 * longestLabel(this.cells.axes[this.roles.rows]) + 26, 54, 140);
    let best = { score: -1 };
    for (let across = 1; across <= panels; across++) {
      const down = Math.ceil(panels / across);
      const width = Math.max(40, this.root.clientWidth / across - this.gutter - 4);
      const height = Math.max(least, room / down - PANEL_TITLE);
      const side = Math.min(width / nx, height / ny, LARGEST_CELL);
      const score = side / (across * down); // Large cells, and no gaps among the panels.
      if (score >= best.score) best = { across, width, height, side, score };
    }
    const span = (axis, size, other, length) => {
      // Cells are square unless that would leave a mere sliver of a picture.
      const thinnest = other === 1 ? LARGEST_CELL : Math.min(22, 200 / size);
      const whole = Math.min(length / size, Math.max(best.side, size === 1 ? 22 : thinnest));
      const cell = Math.min(whole * this.zoom, Math.max(whole, ZOOMED_CELL));
      const count = clamp(Math.floor(length / cell + 1e-6), 1, size), pixels = count * cell;
      const start = clamp(Math.round((this.centre[axis] ?? 0) - count / 2), 0, size - count);
      const bins = clamp(Math.floor(pixels / (this.scattered ? 2 : 1)), 1, count);
      return { axis, start, count, cell, pixels, bins };
    };
    this.across = best.across;
    this.mostZoom = Math.max(1, ZOOMED_CELL / best.side);
    this.x = span(this.roles.columns, nx, ny, best.width);
    this.y = span(this.roles.rows, ny, nx, best.height);
  }

  draw() {
    this.measure();
    const { cells, x, y, roles } = this;
    const fixed = this.sliderAxes.filter((a) => !this.overlaid[a]).map((a) => [a, this.slice[a]]);
    const bins = binCells(cells, this.depths, x, y, roles.panels, fixed), each = x.bins * y.bins;
    this.panels = Array.from({ length: this.size("panels") }, (_, index) => ({
      index,
      bins: bins.subarray(index * each, (index + 1) * each),
      canvas: element("canvas"),
      motion: element("div.motion"),
    }));
    const grid = element("div.panels", ...this.panels.map((panel) => this.frame(panel, fixed)));
    styled(grid, { "--across": String(this.across), "--gutter": this.gutter });
    this.root.replaceChildren(grid);
    if (x.bins < x.count || y.bins < y.count) {
      const text = "Each dot shows the soonest reached of several cells. Zoom in to part them.";
      this.root.append(element("p.caption", text));
    }
    this.showLayer(this.layer, this.sweeps);
  }

  frame(panel, fixed) {
    const { cells, x, y, roles } = this;
    const plot = element("div.plot", panel.canvas, panel.motion, ...this.marker(panel, fixed));
    const frame = element("div.panel", styled(plot, { width: x.pixels, height: y.pixels }));
    if (roles.panels >= 0) {
      const name = element("span", cells.axes[roles.panels].name);
      frame.append(element("h3", name, element("b", cells.label(roles.panels, panel.index))));
    }
    if (y.axis >= 0) {
      frame.append(this.ticks(y, "down"), element("h4.down", cells.axes[y.axis].name));
    }
    if (x.axis >= 0 && panel.index >= this.panels.length - this.across) {
      frame.append(this.ticks(x, "across"), element("h4.across", cells.axes[x.axis].name));
    }
    return frame;
  }

  marker(panel, fixed) {
    if (this.chosen < 0) return [];
    const position = this.cells.position(this.chosen);
    const [left, top] = [this.x, this.y]
      .map((s) => ((position[s.axis] ?? 0) - s.start + 0.5) * s.cell);
    const here = (position[this.roles.panels] ?? 0) === panel.index
      && fixed.every(([axis, at]) => position[axis] === at)
      && left > 0 && left < this.x.pixels && top > 0 && top < this.y.pixels;
    const [width, height] = [this.x, this.y].map((span) => Math.max(span.cell, 7));
    return here ? [styled(element("i.marker"), { left, top, width, height })] : [];
  }

  /** As many of an axis's labels as fit. */
  ticks({ axis, start, count, cell }, orientation) {
    const { labels } = this.cells.axes[axis], longest = longestLabel(this.cells.axes[axis]);
    const written = 6.5 * longest + 6;
    const turned = orientation === "across" && labels !== null && written > cell;
    const room = labels ? 8 : orientation === "across" ? written + 6 : 18;
    const needed = Math.ceil((labels && cell < room ? 12 : room) / cell);
    const power = 10 ** Math.floor(Math.log10(needed));
    const every = [1, 2, 5, 10].find((round) => round * power >= needed) * power;
    const ticks = element(`div.ticks.${orientation}${turned ? ".turned" : ""}`);
    const chosen = this.cells.coords[axis][this.chosen];
    for (let at = Math.ceil(start / every) * every; at < start + count; at += every) {
      const tick = element(at === chosen ? "span.chosen" : "span", this.cells.label(axis, at));
      ticks.append(styled(tick, { "--at": (at - start + 0.5) * cell }));
    }
    const font = Math.min(11, cell * every - 0.5);
    const length = Math.min(0.75 * font * longest + 4, 104);
    return styled(ticks, { "font-size": font, "--length": length });
  }

  /** Colour the field after `layer` layers, and animate that layer's `sweeps`. */
  showLayer(layer, sweeps) {
    Object.assign(this, { layer, sweeps });
    const name = (role) => this.cells.axes[this.roles[role]]?.name;
    for (const { index, bins, canvas, motion } of this.panels) {
      paintBins(canvas, bins, this.x, this.y, this.depths, layer, this.nLayers);
      const pulses = motionsAlong(sweeps, name("panels")).map(({ way, seconds }) => {
        const turn = way === "forward" ? index : this.panels.length - 1 - index;
        const delay = (turn / this.panels.length - 1) * seconds;
        return styled(element("i.pulse"), {
          "animation-duration": `${seconds}s`,
          "animation-delay": `${delay}s`,
        });
      });
      motion.replaceChildren(
        ...bands(sweeps, name("columns"), "across"),
        ...bands(sweeps, name("rows"), "down"),
        ...pulses,
      );
    }
  }

  /** The `position` under the pointer, with the `cell` there or -1; null outside the panels. */
  pointed({ clientX, clientY }) {
    const { x, y, roles } = this;
    for (const panel of this.panels) {
      const box = panel.canvas.getBoundingClientRect();
      const u = (clientX - box.left) / box.width, v = (clientY - box.top) / box.height;
      if (u < 0 || u >= 1 || v < 0 || v >= 1) continue;
      const drawn = new Map([
        [x.axis, x.start + Math.floor(u * x.count)],
        [y.axis, y.start + Math.floor(v * y.count)],
        [roles.panels, panel.index],
      ]);
      const position = this.slice.map((at, axis) => drawn.get(axis) ?? at);
      return { position, u, v, cell: this.nearest(panel.bins, u, v) };
    }
    return null;
  }

  /** Dots are hard to hit, so among them the closest within a few pixels counts. */
  nearest(bins, u, v) {
    const { x, y } = this;
    const column = Math.floor(u * x.bins), row = Math.floor(v * y.bins);
    const [dx, dy] = [x, y]
      .map((s) => (s.cell < SMALLEST_TILE ? Math.round((5 * s.bins) / s.pixels) : 0));
    let found = -1, least = Infinity;
    for (let r = Math.max(0, row - dy); r <= Math.min(y.bins - 1, row + dy); r++) {
      for (let c = Math.max(0, column - dx); c <= Math.min(x.bins - 1, column + dx); c++) {
        const cell = bins[r * x.bins + c], distance = Math.hypot(r - row, c - column);
        if (cell >= 0 && distance < least) [found, least] = [cell, distance];
      }
    }
    return found;
  }

  /** Zoom around the pointed `spot`, or else the chosen cell. */
  zoomBy(factor, spot = null) {
    this.zoom = clamp(this.zoom * factor, 1, this.mostZoom);
    this.measure();
    const focus = spot?.position ?? (this.chosen < 0 ? null : this.cells.position(this.chosen));
    for (const [{ axis, count }, share] of [[this.x, spot?.u], [this.y, spot?.v]]) {
      if (!focus || axis < 0) continue;
      this.centre[axis] = focus[axis] + 0.5 + (0.5 - (share ?? 0.5)) * count;
    }
    this.draw();
  }

  listen() {
    const root = this.root, tooltip = byId("tooltip");
    let drag = null;
    root.onpointerdown = (event) => {
      if (event.button || !this.pointed(event)) return;
      drag = { event, x: this.x, y: this.y, moved: false };
      root.setPointerCapture(event.pointerId);
    };
    root.onpointermove = (event) => {
      tooltip.hidden = true;
      if (!drag) return this.explain(event, tooltip);
      const dx = event.clientX - drag.event.clientX, dy = event.clientY - drag.event.clientY;
      drag.moved ||= Math.hypot(dx, dy) > 4;
      if (!drag.moved || this.zoom === 1) return;
      for (const [{ axis, start, count, cell }, shift] of [[drag.x, dx], [drag.y, dy]]) {
        if (axis >= 0) this.centre[axis] = start + count / 2 - shift / cell;
      }
      this.draw();
    };
    root.onpointerup = (event) => {
      const cell = drag && !drag.moved ? (this.pointed(event)?.cell ?? -1) : -1;
      drag = null;
      if (cell < 0) return;
      tooltip.hidden = true;
      this.onPick(cell);
    };
    root.onpointercancel = () => (drag = null);
    root.onpointerleave = () => (tooltip.hidden = true);
    // A plain wheel still scrolls the page. A trackpad's pinch arrives as a wheel with ctrlKey.
    root.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoomBy(2 ** clamp(-event.deltaY / 50, -1, 1), this.pointed(event));
    }, { passive: false });
  }

  explain(event, tooltip) {
    const spot = this.pointed(event);
    if (!spot) return;
    const { cells } = this, absent = spot.cell < 0, depth = this.depths[spot.cell];
    const position = absent ? spot.position : cells.position(spot.cell);
    const rows = position.flatMap((at, axis) => {
      const any = absent && this.overlaid[axis] && this.sliderAxes.includes(axis);
      const label = any ? "all" : cells.label(axis, at);
      return [element("dt", cells.axes[axis].name), element("dd", label)];
    });
    let verdict = `influences it from layer ${depth} on`;
    if (absent) verdict = "absent";
    else if (this.chosen < 0) verdict = "click to choose";
    else if (depth === 0) verdict = "chosen";
    else if (depth === NEVER) verdict = "never influences it";
    tooltip.replaceChildren(element("dl", ...rows), element("p", verdict));
    tooltip.hidden = false;
    styled(tooltip, {
      left: Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20),
      top: Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8),
    });
  }
}

/** In characters, going by the first labels of a long axis. */
function longestLabel({ labels, size } = { size: 1 }) {
  return Math.max(...(labels?.slice(0, 500) ?? [String(size)]).map((label) => label.length));
}

/** The two longest axes make the picture, and a short third one repeats it in panels. */
function defaultRoles(axes) {
  const longest = [...axes.keys()].sort((a, b) => axes[b].size - axes[a].size || b - a);
  let [columns = -1, rows = -1] = longest.slice(0, 2).sort((a, b) => b - a);
  if (rows >= 0 && axes[rows].size > 2 * axes[columns].size) [columns, rows] = [rows, columns];
  const panels = longest.slice(2).find((axis) => axes[axis].size > 1 && axes[axis].size <= 6) ?? -1;
  return { columns, rows, panels };
}

// One drawing of some cells: the part that shows, and which cell lies where.

class Picture {
  /**
   * `roles` says which axes are the `columns`, `rows` and `panels`; -1 is none. The cell `usual`
   * stands in until one is named. A `stretched` picture fills its width, and zooms only that way.
   */
  constructor(root, cells, nLayers, { roles, usual, stretched = false }) {
    Object.assign(this, { root, cells, nLayers, roles, usual, stretched });
    // Any one slice of a scattered lattice is nearly empty, so its slices start laid together.
    this.scattered = cells.count < cells.gridSize / 200;
    this.slice = cells.position(0);
    this.overlaid = cells.axes.map(() => this.scattered);
    this.centre = cells.axes.map(({ size }) => size / 2);
    this.zoom = 1;
    this.room = 0; // The height that it may take.
    this.chosen = this.asked = -1; // The output and the input.
    this.depths = new Uint16Array(cells.count).fill(NEVER);
    this.layer = 0;
    this.sweeps = [];
  }

  /** The axes that are not drawn, and have more than one position. */
  get sliderAxes() {
    const { axes } = this.cells, drawn = Object.values(this.roles);
    return [...axes.keys()].filter((axis) => !drawn.includes(axis) && axes[axis].size > 1);
  }

  /** The `[axis, position]` that a cell must have to be drawn. */
  get fixed() {
    return this.sliderAxes.filter((a) => !this.overlaid[a]).map((a) => [a, this.slice[a]]);
  }

  axis(role) {
    return this.cells.axes[this.roles[role]];
  }

  size(role) {
    return this.axis(role)?.size ?? 1;
  }

  /** Have the next drawing include `cell`. */
  reveal(cell) {
    this.slice = this.cells.position(cell);
    for (const { axis, start, count } of [this.x, this.y]) {
      const at = this.slice[axis];
      if (at < start || at >= start + count) this.centre[axis] = at + 0.5;
    }
  }

  measure() {
    Object.assign(this, layOut(this));
    if (this.zoom <= this.mostZoom) return;
    this.zoom = this.mostZoom;
    this.measure();
  }

  draw() {
    this.measure();
    const { cells, x, y, roles, root } = this;
    const bins = binCells(cells, this.depths, x, y, roles.panels, this.fixed);
    const each = x.bins * y.bins;
    this.panels = Array.from({ length: this.size("panels") }, (_, index) => ({
      index,
      bins: bins.subarray(index * each, (index + 1) * each),
      canvas: element("canvas"),
      motion: element("div.motion"),
    }));
    const grid = element("div.panels", ...this.panels.map((panel) => framePanel(this, panel)));
    grid.ariaHidden = "true"; // The boxes and the answers say the same in words.
    root.replaceChildren(styled(grid, { "--across": String(this.across), "--gutter": this.gutter }));
    root.classList.toggle("zoomable", this.mostZoom > 1);
    root.classList.toggle("zoomed", this.zoom > 1);
    if (x.bins < x.count || y.bins < y.count) {
      const text = "Each dot shows the soonest reached of several cells. Zoom in to part them.";
      root.append(element("p.caption", text));
    }
    this.showLayer(this.layer, this.sweeps);
  }

  /** Colour the field after `layer` layers, and animate that layer's `sweeps`. */
  showLayer(layer, sweeps) {
    Object.assign(this, { layer, sweeps });
    const name = (role) => this.axis(role)?.name;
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

  /** The `panel` and `position` under the pointer, with the `cell` there or -1; or else null. */
  pointed({ clientX, clientY, pointerType }) {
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
      const cell = this.nearest(panel.bins, u, v, pointerType === "touch" ? 12 : SMALLEST_TILE);
      return { panel: panel.index, position, cell };
    }
    return null;
  }

  /** Cells of less than `slack` pixels are hard to hit, so the closest within that counts. */
  nearest(bins, u, v, slack) {
    const { x, y } = this;
    const column = Math.floor(u * x.bins), row = Math.floor(v * y.bins);
    const [dx, dy] = [x, y].map((s) => (s.cell < slack ? Math.round((slack * s.bins) / s.pixels) : 0));
    let found = -1, least = Infinity;
    for (let r = Math.max(0, row - dy); r <= Math.min(y.bins - 1, row + dy); r++) {
      for (let c = Math.max(0, column - dx); c <= Math.min(x.bins - 1, column + dx); c++) {
        const cell = bins[r * x.bins + c], distance = Math.hypot(r - row, c - column);
        if (cell >= 0 && distance < least) [found, least] = [cell, distance];
      }
    }
    return found;
  }

  /**
   * The next cell from `cell`, in the direction `step` along the axis that has `role`. If its own
   * line has none, it is the closest one that way, so that no cell of a sparse lattice is a trap.
   */
  neighbour(cell, role, step) {
    const { cells } = this, from = cells.position(cell), along = this.roles[role];
    const { size, periodic } = cells.axes[along];
    const around = (at) => (periodic ? (at + size) % size : at);
    const adjacent = cells.find(from.with(along, around(from[along] + step)));
    if (adjacent >= 0) return adjacent;
    const free = [along, this.roles.columns, this.roles.rows];
    const isFree = (axis) => free.includes(axis)
      || (this.overlaid[axis] && this.sliderAxes.includes(axis));
    let found = cell, least = Infinity;
    cells.eachAt(from.map((at, axis) => (isFree(axis) ? -1 : at)), (other) => {
      const ahead = around((cells.coords[along][other] - from[along]) * step);
      if (ahead <= 0) return;
      const aside = from.reduce((sum, at, axis) =>
        sum + (axis === along ? 0 : Math.abs(cells.coords[axis][other] - at)), 0);
      const cost = aside ? ahead + aside + size : ahead;
      if (cost < least) [found, least] = [other, cost];
    });
    return found;
  }

  /** Zoom around the chosen cell, if there is one. */
  zoomBy(factor) {
    this.zoom = clamp(this.zoom * factor, 1, this.mostZoom);
    if (this.chosen >= 0) this.centre = this.cells.position(this.chosen).map((at) => at + 0.5);
    this.draw();
  }

  /** The point of the lattice that `panel` draws under the pointer, as `[column, row]`. */
  under(panel, { clientX, clientY }) {
    const { x, y } = this, box = this.panels[panel].canvas.getBoundingClientRect();
    return [x.start + (clientX - box.left) / x.cell, y.start + (clientY - box.top) / y.cell];
  }

  /** Draw at `zoom`, with the point `held` of `panel` under the pointer. */
  hold({ panel, held }, { clientX, clientY }, zoom) {
    zoom = clamp(zoom, 1, this.mostZoom);
    if (zoom === 1 && this.zoom === 1) return;
    const box = this.panels[panel].canvas.getBoundingClientRect();
    this.zoom = zoom;
    this.measure();
    // As a picture grows, its top and its middle stay where they are.
    const { x, y, centre } = this;
    if (x.axis >= 0) centre[x.axis] = held[0] + (box.left + box.width / 2 - clientX) / x.cell;
    if (y.axis >= 0) centre[y.axis] = held[1] + (box.top + y.pixels / 2 - clientY) / y.cell;
    this.draw();
  }
}

// The controls that say which axes a picture draws, and where it cuts the others.

const MOST_PANELS = 16;

class AxisControls {
  constructor(picture) {
    this.picture = picture;
    this.build();
  }

  build() {
    const rank = this.picture.cells.axes.length;
    const roles = rank < 2 ? [] : ["columns", "rows", "panels"].slice(0, rank);
    byId("roles").replaceChildren(...roles.map((role) => this.menu(role)));
    this.sliders = this.picture.sliderAxes.map((axis) => this.slider(axis));
    byId("sliders").replaceChildren(...this.sliders.map(({ row }) => row));
    this.update();
  }

  menu(role) {
    const { roles, cells } = this.picture;
    const menu = element("select");
    menu.id = role;
    if (role === "panels") menu.add(new Option("none", -1));
    cells.axes.forEach(({ name, size }, axis) => {
      const free = size <= MOST_PANELS && axis !== roles.columns && axis !== roles.rows;
      if (role !== "panels" || free) menu.add(new Option(name, axis));
    });
    menu.value = roles[role];
    menu.onchange = () => {
      const axis = Number(menu.value);
      const holder = Object.keys(roles).find((other) => axis >= 0 && roles[other] === axis);
      if (holder) roles[holder] = roles[role];
      roles[role] = axis;
      if (this.picture.size("panels") > MOST_PANELS) roles.panels = -1;
      this.picture.zoom = 1;
      this.build();
      this.picture.draw();
      byId(role).focus();
    };
    return element("label", role, menu);
  }

  slider(axis) {
    const picture = this.picture, { name, size } = picture.cells.axes[axis];
    const range = Object.assign(element("input"), { type: "range", max: size - 1 });
    range.ariaLabel = name;
    const all = Object.assign(element("input"), { type: "checkbox" });
    const [motion, output] = [element("div.motion"), element("output")];
    const change = (overlaid) => {
      picture.slice[axis] = range.valueAsNumber;
      picture.overlaid[axis] = overlaid;
      picture.draw();
      this.update();
    };
    range.oninput = () => change(false);
    all.onchange = () => change(all.checked);
    const track = element("div.track", motion, range), tick = element("label", all, "all");
    const row = element("div.slider", element("span", name), track, output, tick);
    return { axis, row, range, all, motion, output };
  }

  /** Follow the picture's slice and sweeps. */
  update() {
    const { cells, slice, overlaid, sweeps } = this.picture;
    for (const { axis, range, all, motion, output } of this.sliders) {
      range.value = slice[axis];
      all.checked = overlaid[axis];
      const { name, size } = cells.axes[axis];
      output.textContent = overlaid[axis] ? `all ${grouped(size)}` : cells.label(axis, slice[axis]);
      motion.replaceChildren(...bands(sweeps, name, "across"));
    }
  }
}

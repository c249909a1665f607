// The controls that say which axes a picture draws, and where it cuts the others.

const MOST_PANELS = 16;
const SHORTEST_TRACK = 130;
// A slider's "all", and the gaps between its parts.
const SLIDER_MARGINS = 80;

class AxisControls {
  /** `onChange()` follows a change of the axes that are drawn. */
  constructor(picture, onChange) {
    Object.assign(this, { picture, onChange, labelWidth: Infinity });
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
    cells.axes.forEach(({ size, shortName }, axis) => {
      const free = size <= MOST_PANELS && axis !== roles.columns && axis !== roles.rows;
      if (role !== "panels" || free) menu.add(new Option(shortName(180, 13), axis));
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
      this.onChange();
      byId(role).focus();
    };
    return element("label", role, menu);
  }

  slider(axis) {
    const picture = this.picture, { name, size } = picture.cells.axes[axis];
    const range = Object.assign(element("input"), { type: "range", max: size - 1 });
    range.ariaLabel = name;
    const all = Object.assign(element("input"), { type: "checkbox" });
    all.ariaLabel = `all of ${name}`;
    const [motion, caption, output] = ["div.motion", "span", "output"].map((kind) => element(kind));
    const change = (overlaid) => {
      picture.slice[axis] = range.valueAsNumber;
      picture.overlaid[axis] = overlaid;
      picture.draw();
      this.update();
    };
    range.oninput = () => change(false);
    all.onchange = () => change(all.checked);
    const track = element("div.track", motion, range), tick = element("label", all, "all");
    const row = element("div.slider", caption, track, output, tick);
    return { axis, row, range, all, motion, caption, output };
  }

  /** Share the width. Names give way before labels do, and long labels go above their tracks. */
  fit() {
    const axes = this.sliders.map(({ axis }) => this.picture.cells.axes[axis]);
    const room = byId("space").clientWidth - SLIDER_MARGINS;
    const names = Math.max(0, ...axes.map((axis) => textWidth(axis.title(Infinity, 13), 13)));
    const labels = Math.max(0, ...axes.map((axis) =>
      Math.max(axis.widest(13), textWidth(`all ${grouped(axis.size)}`, 13))));
    const shortest = Math.min(names, 72);
    const stacked = shortest + SHORTEST_TRACK + labels > room;
    const free = stacked ? room + 10 : room - SHORTEST_TRACK;
    this.labelWidth = Math.min(labels, free - shortest);
    const nameWidth = Math.min(names, free - this.labelWidth, 240);
    this.sliders.forEach(({ caption }, i) => (caption.textContent = axes[i].title(nameWidth, 13)));
    styled(byId("sliders"), { "--name": nameWidth, "--label": this.labelWidth });
    byId("sliders").classList.toggle("stacked", stacked);
    this.update();
  }

  /** Follow the picture's slice and sweeps. */
  update() {
    const { cells, slice, overlaid, sweeps } = this.picture;
    for (const { axis, range, all, motion, output } of this.sliders) {
      range.value = slice[axis];
      all.checked = overlaid[axis];
      const own = cells.axes[axis], label = own.shortLabel(slice[axis], this.labelWidth, 13);
      output.textContent = overlaid[axis] ? `all ${grouped(own.size)}` : label;
      range.ariaValueText = own.label(slice[axis]);
      motion.replaceChildren(...bands(sweeps, own.name, "across"));
    }
  }
}

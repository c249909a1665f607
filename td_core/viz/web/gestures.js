// Working a picture with a mouse, fingers or keys.

const KEY_MOVES = {
  ArrowLeft: ["columns", -1], ArrowRight: ["columns", 1],
  ArrowUp: ["rows", -1], ArrowDown: ["rows", 1],
  PageUp: ["panels", -1], PageDown: ["panels", 1],
};
const KEY_ZOOMS = { "+": 2, "=": 2, "-": 0.5 };

class Gestures {
  /**
   * `viewer.pick(picture, cell, role)` is told of a click, a tap or a move by key, and
   * `viewer.role` says whether that names the "output" or the "input".
   */
  constructor(picture, viewer) {
    Object.assign(this, { picture, viewer, pointers: new Map(), grip: null, tap: null });
    const { root } = picture;
    root.onpointerdown = (event) => this.press(event);
    root.onpointermove = (event) => this.move(event);
    root.onpointerup = root.onpointercancel = (event) => this.release(event);
    root.onpointerleave = ({ pointerType }) => pointerType !== "touch" && hideTooltip();
    root.onkeydown = (event) => this.key(event);
    // A plain wheel still scrolls the page. A trackpad's pinch arrives as a wheel with ctrlKey.
    root.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.turnWheel(event);
    }, { passive: false });
    // Otherwise a pinch that drifts up or down becomes a scroll.
    root.addEventListener("touchstart", (event) => {
      if (this.pointers.size > 1 && picture.mostZoom > 1 && event.cancelable) event.preventDefault();
    }, { passive: false });
  }

  turnWheel(event) {
    const { picture } = this, { clientX, clientY } = event;
    const state = () => [clientX, clientY, picture.zoom, ...picture.centre].join();
    // A picture moves by whole cells, so taking hold anew at every notch would drift.
    if (this.wheel?.state !== state()) {
      const panel = picture.pointed(event)?.panel ?? 0;
      this.wheel = { panel, held: picture.under(panel, event) };
    }
    picture.hold(this.wheel, event, picture.zoom * 2 ** clamp(-event.deltaY / 50, -1, 1));
    this.wheel.state = state();
  }

  press(event) {
    const spot = this.picture.pointed(event);
    // A pinch need not put both fingers on the cells.
    if (event.button || (!spot && event.pointerType !== "touch")) return;
    if (event.isPrimary) this.pointers.clear();
    this.tap = this.pointers.size ? null : event;
    this.pointers.set(event.pointerId, event);
    this.picture.root.setPointerCapture(event.pointerId);
    this.takeHold();
  }

  /** The middle of the pointers, and how far apart the first two are. */
  get hand() {
    const [one, other = one] = this.pointers.values();
    return {
      clientX: (one.clientX + other.clientX) / 2,
      clientY: (one.clientY + other.clientY) / 2,
      spread: Math.max(1, Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY)),
    };
  }

  /** Note the point of the lattice that is to stay under the pointers. */
  takeHold() {
    const { picture, hand } = this, spot = picture.pointed(hand);
    if (!spot && this.pointers.size < 2) return void (this.grip = null);
    const panel = spot?.panel ?? 0;
    this.grip = { panel, held: picture.under(panel, hand), zoom: picture.zoom, spread: hand.spread };
  }

  move(event) {
    const { picture, tap, grip } = this;
    if (!this.pointers.has(event.pointerId)) return this.explain(event);
    this.pointers.set(event.pointerId, event);
    const slack = event.pointerType === "touch" ? 10 : 4;
    if (tap && Math.hypot(event.clientX - tap.clientX, event.clientY - tap.clientY) <= slack) return;
    this.tap = null;
    if (grip) picture.hold(grip, this.hand, (grip.zoom * this.hand.spread) / grip.spread);
  }

  release(event) {
    if (!this.pointers.delete(event.pointerId)) return;
    const spot = this.tap && event.type === "pointerup" && this.picture.pointed(this.tap);
    this.tap = null;
    if (this.pointers.size) this.takeHold();
    if (!spot) return;
    if (spot.cell < 0) return this.explain(event); // A finger cannot hover to find that out.
    this.viewer.pick(this.picture, spot.cell, event.shiftKey ? "input" : this.viewer.role);
  }

  key(event) {
    const { picture, viewer } = this;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in KEY_MOVES) {
      const [role, step] = KEY_MOVES[event.key];
      if (picture.roles[role] < 0) return;
      const own = viewer.role === "input" ? picture.asked : picture.chosen;
      const from = own < 0 ? picture.chosen : own;
      const to = from < 0 ? picture.usual : picture.neighbour(from, role, step);
      viewer.pick(picture, to, viewer.role);
    } else if (event.key in KEY_ZOOMS) {
      picture.zoomBy(KEY_ZOOMS[event.key]);
    } else if (event.key === "Enter") {
      viewer.role = viewer.role === "input" ? "output" : "input";
    } else {
      return;
    }
    event.preventDefault();
  }

  /** Name the cell under the pointer, and say from which layer it influences the output. */
  explain(event) {
    const { picture } = this, spot = picture.pointed(event), tooltip = byId("tooltip");
    if (!spot) return hideTooltip();
    const { cells } = picture, absent = spot.cell < 0;
    const position = absent ? spot.position : cells.position(spot.cell);
    const rows = cells.axes.flatMap((axis, i) => {
      const any = absent && picture.overlaid[i] && picture.sliderAxes.includes(i);
      const label = any ? "all" : axis.label(position[i]);
      return [element("dt", axis.shortName(120, TITLE_FONT)), element("dd", label)];
    });
    let verdict = briefVerdict(picture.depths[spot.cell]);
    if (absent) verdict = "absent";
    else if (picture.chosen < 0) verdict = "click to choose";
    tooltip.replaceChildren(element("dl", ...rows), element("p", verdict));
    tooltip.hidden = false;
    styled(tooltip, {
      left: clamp(event.clientX + 14, 4, innerWidth - tooltip.offsetWidth - 20),
      top: clamp(event.clientY + 14, 4, innerHeight - tooltip.offsetHeight - 8),
    });
  }
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

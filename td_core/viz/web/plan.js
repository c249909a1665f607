// The list of layers: each one's sweeps, parameters, and the cells reached by then.

const ARROWS = { 1: ["→", "forward"], 0: ["↔", "both ways"], "-1": ["←", "backward"] };

class PlanList {
  /** `axes` are all the page's. `onPick(k)` is called with a layer's number, counted from 1. */
  constructor({ layers, parts }, axes, onPick) {
    const short = (name) => axes.find((axis) => axis.name === name).shortName(110, 13);
    const most = Math.max(...layers.map((layer) => layer.parameters));
    this.rows = layers.map((layer, i) => {
      const details = [layer.mixer];
      const limit = layer.sweeps.find((sweep) => sweep.limit !== null)?.limit;
      if (limit !== undefined) details.push(`reach\u00a0${grouped(limit)}`);
      if (layer.shared) details.push(`${grouped(layer.shared)} shared`);
      const sweeps = layer.sweeps.map((sweep) => sweepName(sweep, short));
      if (!sweeps.length) sweeps.push("no axis");
      const row = element(
        "button.layer",
        element("span.number", String(i + 1)),
        element("span.what", element("span.sweeps", ...sweeps), element("small", details.join(" · "))),
        meter("parameters", layer.parameters, most),
        element("span.reached"),
      );
      row.onclick = () => onPick(i + 1);
      const colour = layerColour(i + 1, layers.length);
      return styled(row, { "--colour": cssColour(colour), "--on-colour": inkOn(colour) });
    });
    byId("layers").append(...this.rows);
    for (const [name, count] of parts) {
      byId("parts").append(element("dt", name), element("dd", grouped(count)));
    }
  }

  showLayer(k) {
    this.rows.forEach((row, i) => {
      row.setAttribute("aria-current", String(i + 1 === k));
      row.classList.toggle("later", i + 1 > k);
    });
    // On a narrow screen the rows have no room for these.
    const row = this.rows[k - 1], text = (selector) => row.querySelector(selector).textContent;
    byId("current").textContent = `${text("small")} · ${text(".parameters")} parameters`;
    scrollWithin(byId("layers"), row);
  }

  /** `counts[k]` of the `total` cells are reached after k layers. With no counts, show none. */
  showCounts(counts, total) {
    this.rows.forEach((row, i) => {
      const reached = counts ? meter("reached", counts[i + 1], total) : element("span.reached");
      row.lastChild.replaceWith(reached);
    });
  }
}

function sweepName({ axes, direction, side_by_side, wraps }, short) {
  const [arrow, words] = ARROWS[direction], joint = side_by_side ? " + " : " × ";
  const names = element("bdi", axes.map(short).join(joint));
  const name = element("span", names, "\u00a0", element("b", wraps ? `${arrow}\u00a0↻` : arrow));
  name.title = `${axes.join(joint)}, ${words}${wraps ? ", around the ring" : ""}`;
  return name;
}

function meter(kind, value, most) {
  const share = `${(100 * value) / most}%`;
  return styled(element(`span.meter.${kind}`, grouped(value)), { "--share": share });
}

// The list of layers: each one's sweeps, parameters, and the cells reached by then.

const ARROWS = { 1: ["→", "forward"], 0: ["↔", "both ways"], "-1": ["←", "backward"] };

class PlanList {
  /** `onPick(k)` is called with a layer's number, counted from 1. */
  constructor({ layers, parts }, onPick) {
    const most = Math.max(...layers.map((layer) => layer.parameters));
    this.rows = layers.map((layer, i) => {
      const details = [layer.mixer];
      const limit = layer.sweeps.find((sweep) => sweep.limit !== null)?.limit;
      if (limit !== undefined) details.push(`reach\u00a0${grouped(limit)}`);
      if (layer.shared) details.push(`${grouped(layer.shared)} shared`);
      const row = element(
        "button.layer",
        element("span.number", String(i + 1)),
        element("span.what", element("span.sweeps", ...layer.sweeps.map(sweepName)),
          element("small", details.join(" · "))),
        meter("parameters", layer.parameters, most),
        element("span.reached"),
      );
      row.onclick = () => onPick(i + 1);
      return styled(row, { "--colour": cssColour(layerColour(i + 1, layers.length)) });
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
  }

  /** `counts[k]` of the `total` cells are reached after k layers. */
  showCounts(counts, total) {
    this.rows.forEach((row, i) => {
      row.lastChild.replaceWith(meter("reached", counts[i + 1], total));
    });
  }
}

function sweepName({ axes, direction }) {
  const [arrow, words] = ARROWS[direction];
  const name = element("span", element("bdi", axes.join(" × ")), "\u00a0", element("b", arrow));
  name.title = `${axes.join(" × ")}, ${words}`;
  return name;
}

function meter(kind, value, most) {
  const share = `${(100 * value) / most}%`;
  return styled(element(`span.meter.${kind}`, grouped(value)), { "--share": share });
}

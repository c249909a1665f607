// From cells to pixels. Where cells outnumber the pixels, each bin shows one: the soonest reached.

// These read on a light and on a dark page, so a change of theme repaints nothing.
const RAMP = [
  [250, 190, 40], [247, 122, 58], [226, 62, 122], [146, 76, 222], [58, 122, 240], [24, 184, 190],
];
const PRESENT = [128, 140, 165, 145];
const ELSEWHERE = [128, 140, 165, 66];
const ABSENT = [128, 140, 165, 20];
const SMALLEST_TILE = 5;

const cssColour = ([r, g, b, a]) => `rgb(${r} ${g} ${b} / ${a / 255})`;

/** The colour of the cells that are first reached after `k` of `nLayers` layers. */
function layerColour(k, nLayers) {
  const at = (Math.max(k - 1, 0) / Math.max(nLayers - 1, 1)) * (RAMP.length - 1);
  const low = Math.floor(at), high = Math.ceil(at);
  return [...RAMP[low].map((c, i) => Math.round(c + (RAMP[high][i] - c) * (at - low))), 255];
}

/** Black or white, whichever stands out more from a colour. One always reaches WCAG's 4.5 to 1. */
function inkOn(colour) {
  const [r, g, b] = colour.map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
  const luminance = 0.2126 * r + 0.7152 * g + 0.0722 * b;
  return (luminance + 0.05) / 0.05 > 1.05 / (luminance + 0.05) ? "black" : "white";
}

/**
 * For each bin, as (panel, y, x): the cell that it shows, or -1.
 *
 * `x` and `y` are `{axis, start, count, bins}`, where the axis -1 is none. `fixed` lists the
 * `[axis, position]` that a cell must have.
 */
function binCells(cells, depths, x, y, panelAxis, fixed) {
  const none = new Int32Array(cells.count);
  const [xs, ys, panels] = [x.axis, y.axis, panelAxis].map((axis) => cells.coords[axis] ?? none);
  const hidden = new Uint8Array(cells.count);
  for (const [axis, position] of fixed) {
    const column = cells.coords[axis];
    for (let i = 0; i < column.length; i++) if (column[i] !== position) hidden[i] = 1;
  }
  const bins = new Int32Array((cells.axes[panelAxis]?.size ?? 1) * y.bins * x.bins).fill(-1);
  for (let i = 0; i < hidden.length; i++) {
    const dx = xs[i] - x.start, dy = ys[i] - y.start;
    if (hidden[i] || dx < 0 || dx >= x.count || dy < 0 || dy >= y.count) continue;
    const row = panels[i] * y.bins + Math.floor((dy * y.bins) / y.count);
    const bin = row * x.bins + Math.floor((dx * x.bins) / x.count);
    if (bins[bin] < 0 || depths[i] < depths[bins[bin]]) bins[bin] = i;
  }
  return bins;
}

/** Paint one panel's `bins`, with the cells reached within `layer` layers in colour. */
function paintBins(canvas, bins, x, y, depths, layer, nLayers) {
  const reached = Array.from({ length: layer + 1 }, (_, k) => layerColour(k, nLayers));
  const colours = [...reached, PRESENT, ABSENT, ELSEWHERE];
  const shades = new Uint16Array(bins.length);
  for (let bin = 0; bin < bins.length; bin++) {
    if (bins[bin] < 0) shades[bin] = layer + 2;
    else if (depths[bins[bin]] === OTHER_BLOCK) shades[bin] = layer + 3;
    else shades[bin] = Math.min(depths[bins[bin]], layer + 1);
  }
  const roomy = Math.min(x.pixels / x.bins, y.pixels / y.bins) >= SMALLEST_TILE;
  (roomy ? paintTiles : paintPixels)(canvas, shades, colours, x, y);
}

function paintTiles(canvas, shades, colours, x, y) {
  canvas.width = Math.round(x.pixels * devicePixelRatio);
  canvas.height = Math.round(y.pixels * devicePixelRatio);
  const context = canvas.getContext("2d"), styles = colours.map(cssColour);
  const width = canvas.width / x.bins, height = canvas.height / y.bins;
  const side = Math.min(width, height), gap = Math.max(1, Math.round(side / 10));
  shades.forEach((shade, bin) => {
    const column = bin % x.bins, row = Math.floor(bin / x.bins);
    const left = Math.round(column * width), top = Math.round(row * height);
    const right = Math.round((column + 1) * width), bottom = Math.round((row + 1) * height);
    context.fillStyle = styles[shade];
    const tile = [left, top, right - left - gap, bottom - top - gap];
    // Small tiles are many, and a plain rectangle is the cheaper shape.
    if (side < 12 * devicePixelRatio) return context.fillRect(...tile);
    context.beginPath();
    context.roundRect(...tile, side / 6);
    context.fill();
  });
}

function paintPixels(canvas, shades, colours, x, y) {
  canvas.width = x.bins;
  canvas.height = y.bins;
  const image = new ImageData(x.bins, y.bins), pixels = new Uint32Array(image.data.buffer);
  const packed = new Uint32Array(new Uint8Array(colours.flat()).buffer);
  for (let bin = 0; bin < shades.length; bin++) pixels[bin] = packed[shades[bin]];
  canvas.getContext("2d").putImageData(image, 0, 0);
}

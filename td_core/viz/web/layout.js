// Sharing a picture's room among its panels, cells and labels.

const LARGEST_CELL = 44;
const TICK_FONT = 11;
const TITLE_FONT = 12;
const PANEL_TITLE = 24;
const PANEL_GAP = 4;
// Beside the rows' labels: the axis's name, and the space on either side.
const ROW_MARGIN = 24;
const USUAL_LABEL = 104;

/**
 * Where everything in `picture` goes, in pixels.
 *
 * `x` and `y` are the part of each drawn axis that shows. `across` panels lie in a row, each with
 * the room `width`. The rows' labels take its `gutter`, and turned labels of columns `footer`.
 */
function layOut(picture) {
  const { zoom, centre, scattered, stretched, roles, root, room } = picture;
  const [columns, rows] = [picture.axis("columns"), picture.axis("rows")];
  const nx = picture.size("columns"), ny = picture.size("rows"), panels = picture.size("panels");
  const fullGutter = rows ? Math.max(rows.widest(TICK_FONT), 26) + ROW_MARGIN : 14;
  const fullFooter = columns?.labels ? columns.widest(TICK_FONT) : 14;
  const footer = Math.min(fullFooter, USUAL_LABEL, Math.max(room / 4, 60));
  // A short list of labels is worth some scrolling.
  const least = Math.max(22, rows?.labels && ny <= 32 ? 10 * ny : 0);
  const title = roles.panels >= 0 ? PANEL_TITLE : 0, total = root.clientWidth;

  let best = { score: -1 };
  for (let across = 1; across <= panels; across++) {
    const down = Math.ceil(panels / across), width = Math.floor(total / across) - PANEL_GAP;
    const gutter = Math.min(fullGutter, Math.max(USUAL_LABEL + ROW_MARGIN, width / 4));
    const height = Math.max(least, (room - footer - 22) / down - title);
    const side = Math.min(Math.max(width - gutter, 1) / nx, height / ny, LARGEST_CELL);
    const score = side / (across * down); // Large cells, and no gaps among the panels.
    if (across > 1 && width - gutter < 40) break;
    if (score >= best.score) best = { across, down, width, gutter, height, side, score };
  }

  // Cells are square unless that would leave a mere sliver of a picture.
  const unzoomed = (size, length, stretch) => {
    const thinnest = stretch ? LARGEST_CELL : size === 1 ? 22 : Math.min(22, 200 / size);
    return Math.min(length / size, Math.max(best.side, thinnest));
  };
  const wide = unzoomed(nx, Math.max(best.width - best.gutter, 40), stretched || ny === 1);
  const tall = unzoomed(ny, best.height, nx === 1);
  // Long labels get whatever the cells leave free.
  const free = Math.min(best.width - nx * wide, 0.7 * best.width);
  const gutter = Math.max(best.gutter, Math.min(fullGutter, Math.floor(free)));
  const spare = Math.max(0, best.down * (best.height - ny * tall));

  const span = (axis, size, whole, length) => {
    const cell = Math.min(whole * zoom, Math.max(whole, stretched && axis > 0 ? 0 : LARGEST_CELL));
    const count = clamp(Math.floor(length / cell + 1e-6), 1, size), pixels = count * cell;
    const start = clamp(Math.round((centre[axis] ?? 0) - count / 2), 0, size - count);
    const bins = clamp(Math.floor(pixels / (scattered ? 2 : 1)), 1, count);
    return { axis, start, count, cell, pixels, bins };
  };
  return {
    across: best.across,
    width: best.width,
    gutter,
    footer: Math.min(fullFooter, Math.floor(footer + spare)),
    mostZoom: Math.max(1, LARGEST_CELL / (stretched ? wide : Math.min(wide, tall))),
    x: span(roles.columns, nx, wide, Math.max(best.width - gutter, 40)),
    y: span(roles.rows, ny, tall, best.height),
  };
}

/** The two longest axes make the picture, and a short third repeats it in up to `most` panels. */
function defaultRoles(axes, most) {
  const longest = [...axes.keys()].sort((a, b) => axes[b].size - axes[a].size || b - a);
  let [columns = -1, rows = -1] = longest.slice(0, 2).sort((a, b) => b - a);
  if (rows >= 0 && axes[rows].size > 2 * axes[columns].size) [columns, rows] = [rows, columns];
  const isShort = (axis) => axes[axis].size > 1 && axes[axis].size <= most;
  return { columns, rows, panels: longest.slice(2).find(isShort) ?? -1 };
}

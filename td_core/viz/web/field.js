// Receptive fields: the sweeps of td_core.compose.reach, followed for all depths in one pass.

/** The depth of a cell that cannot influence the chosen one after any layer. */
const NEVER = 0xffff;

/** The cells that exist on some axes, numbered in row-major order. */
class Cells {
  /** `axes` are `{name, size, labels}`. `coords` has a list per axis, or is null for all cells. */
  constructor(axes, coords) {
    this.axes = axes;
    this.gridSize = axes.reduce((product, axis) => product * axis.size, 1);
    this.count = coords ? coords[0].length : this.gridSize;
    this.coords = coords ? coords.map((column) => new Int32Array(column)) : gridCoords(axes);
    this.cachedLines = new Map();
  }

  indexOf(name) {
    return this.axes.findIndex((axis) => axis.name === name);
  }

  position(cell) {
    return this.coords.map((column) => column[cell]);
  }

  label(axis, position) {
    return this.axes[axis].labels?.[position] ?? String(position);
  }

  /** The cell at `position`, or -1 if it is absent. */
  find(position) {
    for (let low = 0, high = this.count - 1; low <= high; ) {
      const middle = (low + high) >>> 1;
      const axis = position.findIndex((at, a) => at !== this.coords[a][middle]);
      if (axis < 0) return middle;
      if (position[axis] < this.coords[axis][middle]) high = middle - 1;
      else low = middle + 1;
    }
    return -1;
  }

  /** The lines over the axes `along`: the cells in `order`, cut at `bounds`. */
  lines(along) {
    const key = along.join();
    if (!this.cachedLines.has(key)) {
      const across = [...this.axes.keys()].filter((axis) => !along.includes(axis));
      const order = this.sortedBy([...across, ...along]);
      const starts = new Uint8Array(this.count);
      for (const axis of across) markChanges(starts, order, this.coords[axis]);
      const bounds = [0];
      for (let i = 1; i < this.count; i++) if (starts[i]) bounds.push(i);
      bounds.push(this.count);
      this.cachedLines.set(key, { order, bounds });
    }
    return this.cachedLines.get(key);
  }

  sortedBy(keys) {
    let order = new Int32Array(this.count);
    for (let i = 0; i < order.length; i++) order[i] = i;
    // Row-major order already sorts by the last keys, as far as they ascend.
    let sorted = keys.length - 1;
    while (sorted > 0 && keys[sorted - 1] < keys[sorted]) sorted--;
    for (const axis of keys.slice(0, sorted).reverse()) {
      order = countingSort(order, this.coords[axis], this.axes[axis].size);
    }
    return order;
  }

  /** Each cell's row-major index over the axes `along`. */
  offsets(along) {
    const offsets = new Float64Array(this.count);
    for (const axis of along) {
      const column = this.coords[axis], size = this.axes[axis].size;
      for (let i = 0; i < offsets.length; i++) offsets[i] = offsets[i] * size + column[i];
    }
    return offsets;
  }
}

function gridCoords(axes) {
  const count = axes.reduce((product, axis) => product * axis.size, 1);
  let stride = count;
  return axes.map(({ size }) => {
    const column = new Int32Array(count), period = stride;
    stride /= size;
    for (let i = 0; i < period; i++) column[i] = i / stride;
    for (let done = period; done < count; done *= 2) column.copyWithin(done, 0, done);
    return column;
  });
}

function countingSort(order, column, size) {
  const next = new Int32Array(size + 1), sorted = new Int32Array(order.length);
  for (let i = 0; i < order.length; i++) next[column[i] + 1]++;
  for (let at = 0; at < size; at++) next[at + 1] += next[at];
  for (let i = 0; i < order.length; i++) sorted[next[column[order[i]]]++] = order[i];
  return sorted;
}

function markChanges(marks, order, column) {
  for (let i = 1; i < order.length; i++) {
    if (column[order[i]] !== column[order[i - 1]]) marks[i] = 1;
  }
}

/**
 * For each cell, the fewest layers after which it can influence `cell`: 0 for `cell`, or NEVER.
 *
 * Going back from the last layer, `cell` enters layer k with the depth k, and each sweep hands the
 * least depth to the cells that it reads. Sweeps over other axes than those of `cells` are passed
 * over: none joins time with another axis, so a field is a set of steps times a set of cells.
 */
function depthsFrom(cells, layers, cell) {
  const depths = new Uint16Array(cells.count).fill(NEVER);
  for (let k = layers.length; k > 0; k--) {
    depths[cell] = k;
    const sweeps = layers[k - 1].sweeps.filter(({ axes }) => cells.indexOf(axes[0]) >= 0).reverse();
    if (cells.count < cells.gridSize && sweeps.some((sweep) => sweep.through_absent)) {
      spreadOnGrid(depths, cells, sweeps);
    } else {
      for (const sweep of sweeps) spread(depths, cells, sweep);
    }
  }
  depths[cell] = 0;
  return depths;
}

function spreadOnGrid(depths, cells, sweeps) {
  cells.grid ??= { all: new Cells(cells.axes, null), slots: cells.offsets([...cells.axes.keys()]) };
  const { all, slots } = cells.grid;
  const onGrid = new Uint16Array(all.count).fill(NEVER);
  for (let i = 0; i < slots.length; i++) onGrid[slots[i]] = depths[i];
  for (const sweep of sweeps) spread(onGrid, all, sweep);
  for (let i = 0; i < slots.length; i++) depths[i] = onGrid[slots[i]];
}

function spread(depths, cells, { axes, direction, limit, skip }) {
  const along = axes.map((name) => cells.indexOf(name));
  const { order, bounds } = cells.lines(along);
  const holesCount = limit !== null && !skip && cells.count < cells.gridSize;
  const offsets = holesCount ? cells.offsets(along) : null;
  const queue = limit === null ? null : new Int32Array(cells.count);
  // A forward sweep reads earlier cells, so depths travel against its direction.
  for (const step of direction ? [-direction] : [1, -1]) {
    for (let line = 1; line < bounds.length; line++) {
      const first = step > 0 ? bounds[line - 1] : bounds[line] - 1;
      const end = step > 0 ? bounds[line] : bounds[line - 1] - 1;
      if (queue) windowMinimum(depths, order, first, end, step, limit, offsets, queue);
      else runningMinimum(depths, order, first, end, step);
    }
  }
}

function runningMinimum(depths, order, first, end, step) {
  let least = NEVER;
  for (let i = first; i !== end; i += step) {
    const cell = order[i];
    if (depths[cell] < least) least = depths[cell];
    else depths[cell] = least;
  }
}

/** Distance is counted in `offsets`, or else in cells. `queue` is scratch space. */
function windowMinimum(depths, order, first, end, step, limit, offsets, queue) {
  // Walking away from the window leaves the depths that it still has to read untouched.
  let head = 0, tail = 0, next = end - step;
  for (let i = next; i !== first - step; i -= step) {
    for (; next !== first - step; next -= step) {
      const distance = offsets ? offsets[order[i]] - offsets[order[next]] : i - next;
      if (distance * step > limit) break;
      while (tail > head && depths[order[queue[tail - 1]]] >= depths[order[next]]) tail--;
      queue[tail++] = next;
    }
    depths[order[i]] = depths[order[queue[head]]];
    if (queue[head] === i) head++;
  }
}

/** At index k: how many of `depths` are at most k. */
function reachedCounts(depths, nLayers) {
  const counts = new Array(nLayers + 1).fill(0);
  for (let i = 0; i < depths.length; i++) if (depths[i] !== NEVER) counts[depths[i]]++;
  for (let k = 1; k <= nLayers; k++) counts[k] += counts[k - 1];
  return counts;
}

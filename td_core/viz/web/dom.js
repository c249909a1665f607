// Building elements. A string is only ever appended as a text node, so a label cannot be markup.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const grouped = (number) => number.toLocaleString("en-US");
const listed = (words, type) => new Intl.ListFormat("en-GB", { type }).format(words);
/** Whether the plan lies along the bottom of the screen, and not beside the pictures. */
const isNarrow = () => getComputedStyle(byId("plan")).position === "sticky";

/** `kind` is a tag with any classes, as in "div.panel". */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

/** Set CSS properties, in which a number means pixels. */
function styled(target, properties) {
  for (const [name, value] of Object.entries(properties)) {
    target.style.setProperty(name, typeof value === "number" ? `${value}px` : value);
  }
  return target;
}

/** Scroll `list`, and not the page, until `item` shows. The list must be its offset parent. */
function scrollWithin(list, item) {
  const least = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = clamp(list.scrollTop, Math.min(least, item.offsetTop), item.offsetTop);
}

/** How `sweeps` move along the axis `name`: a `{way, seconds}` for each direction. */
function motionsAlong(sweeps, name) {
  return sweeps.filter(({ axes }) => axes.includes(name)).flatMap(({ axes, direction }) => {
    // On a line over several axes, the slower ones take longer.
    const seconds = direction ? 1.6 * 2 ** (axes.length - 1 - axes.indexOf(name)) : 1.6;
    const ways = direction ? [direction > 0 ? "forward" : "backward"] : ["forward", "backward"];
    return ways.map((way) => ({ way, seconds }));
  });
}

/** The moving bands that show `sweeps` along an axis that is drawn "across" or "down". */
function bands(sweeps, name, orientation) {
  return motionsAlong(sweeps, name).map(({ way, seconds }) =>
    styled(element(`i.band.${orientation}.${way}`), { "animation-duration": `${seconds}s` }));
}

// Fitting texts into a width, so that each can still be told from the others of its kind.

const FONT = getComputedStyle(document.documentElement).fontFamily;
const RULER = document.createElement("canvas").getContext("2d");
const LETTERS = new Intl.Segmenter();

/** In pixels, and in bold, so that a label need not change when it is chosen. */
function textWidth(text, fontSize) {
  RULER.font = `700 ${fontSize}px ${FONT}`;
  return Math.ceil(RULER.measureText(text).width);
}

class Shortener {
  /** If `numbered`, a text that would still look like another ends in its index, as in "#12". */
  constructor(texts, numbered) {
    Object.assign(this, { texts, numbered, known: new Map() });
  }

  /** The text at `index`, less the parts that tell least about it, as far as `width` demands. */
  fit(index, width, fontSize) {
    const text = this.texts[index], fits = (short) => textWidth(short, fontSize) <= width;
    if (fits(text)) return text;
    const key = [index, Math.floor(width), fontSize].join();
    if (!this.known.has(key)) this.known.set(key, this.distinct(index, fits));
    return this.known.get(key);
  }

  distinct(index, fits) {
    const text = this.texts[index], sorted = (this.sorted ??= this.texts.toSorted());
    const { short, telling } = this.cut(text, fits);
    if (!this.numbered) return short;
    const at = firstWhere(0, sorted.length, (i) => sorted[i] >= text);
    const closest = [sorted[at - 1], sorted[at + 1]].filter((other) => other !== undefined);
    if (telling && closest.every((other) => this.cut(other, fits).short !== short)) return short;
    return `${this.cut(text, (less) => fits(`${less} #${index}`)).short} #${index}`.trim();
  }

  /** The most of `text` that fits. It is `telling` if it kept every letter at a fork. */
  cut(text, fits) {
    const letters = [...LETTERS.segment(text)];
    const forks = this.forks(text).map((at) => letters.findLastIndex(({ index }) => index <= at));
    const order = mostTellingFirst(letters.map(({ segment }) => segment), forks);
    const keeping = (count) => {
      const kept = new Set(order.slice(0, count));
      const shown = ({ segment }, i) => (kept.has(i) ? segment : i && !kept.has(i - 1) ? "" : "…");
      return letters.map(shown).join("");
    };
    const count = firstWhere(0, letters.length + 1, (n) => !fits(keeping(n))) - 1;
    return { short: count < 0 ? "" : keeping(count), telling: count >= new Set(forks).size };
  }

  /** Where `text` parts from the others that begin as it does. */
  forks(text) {
    const { sorted } = this, forks = [];
    for (let low = 0, high = sorted.length - 1; sorted[low] !== sorted[high]; ) {
      let at = 0;
      while (sorted[low][at] === sorted[high][at]) at++;
      forks.push(at);
      if (at >= text.length) break;
      const start = text.slice(0, at + 1);
      low = firstWhere(low, high + 1, (i) => sorted[i] >= start);
      high = firstWhere(low, high + 1, (i) => !sorted[i].startsWith(start)) - 1;
    }
    return forks.length ? forks : [0];
  }
}

/** The indices of `letters`: the forks, then the rest of their words, then what is near them. */
function mostTellingFirst(letters, forks) {
  let gaps = 0;
  const words = letters.map((letter) => (/[\p{L}\p{N}]/u.test(letter) ? gaps : gaps++));
  const costs = letters.map((_, i) => Math.min(...forks.map((fork) =>
    (i < fork ? 1.5 * (fork - i) : i - fork) + (words[i] === words[fork] ? 0 : 12))));
  return [...letters.keys()].sort((a, b) => costs[a] - costs[b]);
}

/** The first index from `low` that passes `test`, which all later ones pass too; else `end`. */
function firstWhere(low, end, test) {
  while (low < end) {
    const middle = (low + end) >>> 1;
    if (test(middle)) end = middle;
    else low = middle + 1;
  }
  return low;
}

// What the tasks' colours mean. Colour is never the only way to tell: each category has a shape
// too, and its button in the legend searches for it, which dims all the others.

const SHAPES = ["●", "■", "▲", "◆", "▼", "✚", "★", "○"];
const CATEGORIES_AT_ONCE = 24;

class Legend extends EventTarget {
  /** For each item, its index into the theme's series. */
  series;

  constructor(run, matches) {
    super();
    Object.assign(this, { run, matches });
    const choice = $("colour-by");
    choice.closest("label").hidden = !run.label.some((label) => run.texts[label] !== null);
    choice.addEventListener("change", () => this.#colourBy(choice.value));
    // Going back to the page may restore the choice, and tells of no change.
    addEventListener("pageshow", () => this.#colourBy(choice.value));
    matches.addEventListener("change", () => this.#press());
    this.#colourBy(choice.value);
  }

  /** The categories that take the most time get colours of their own. */
  #colourBy(field) {
    const { run, matches } = this;
    const [column, seconds] = [field === "codelet" ? run.name : run.label, new Map()];
    for (let item = 0; item < run.tasks; item++) {
      seconds.set(column[item], (seconds.get(column[item]) ?? 0) + run.seconds(item));
    }
    const ranked = [...seconds.keys()].sort((a, b) => seconds.get(b) - seconds.get(a));
    const coloured = ranked.slice(0, SERIES).sort((a, b) => a - b);
    const series = new Map(coloured.map((text, i) => [text, i]));
    this.series = Uint8Array.from(column, (text, item) =>
      run.isTask(item) ? (series.get(text) ?? OTHER) : NOT_A_TASK,
    );

    const button = (text) => {
      const [i, query] = [series.get(text) ?? OTHER, exactly(field, run.texts[text])];
      const onclick = () => matches.find(matches.query === query ? "" : query);
      const shape = h("span", { class: `series-${i}`, "aria-hidden": true }, SHAPES[i]);
      const state = { value: query, "aria-pressed": matches.query === query };
      return h("button", { onclick, ...state }, shape, run.texts[text] ?? "no label");
    };
    $("categories").replaceChildren();
    appendSome($("categories"), [...coloured, ...ranked.slice(SERIES)], button, CATEGORIES_AT_ONCE);
    this.dispatchEvent(new Event("change"));
  }

  #press() {
    for (const button of $("categories").querySelectorAll("[aria-pressed]"))
      button.setAttribute("aria-pressed", button.value === this.matches.query);
  }
}

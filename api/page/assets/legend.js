// What the tasks' colours mean. Colour is never the only way to tell: each category has a shape
// too, and its button in the legend dims all the others.

const SHAPES = ["●", "■", "▲", "◆", "▼", "✚", "★", "○"];

class Legend extends EventTarget {
  /** For each item, its index into the theme's series. */
  series;
  #only = null;

  constructor(run, theme) {
    super();
    Object.assign(this, { run, theme });
    const choice = $("colour-by");
    choice.closest("label").hidden = !run.label.some((label) => run.texts[label] !== null);
    choice.addEventListener("change", () => this.#colourBy(run[choice.value]));
    this.#colourBy(run.name);
  }

  isDimmed = (item) => this.#only !== null && this.series[item] !== this.#only;

  /** The categories that take the most time get the colours. */
  #colourBy(column) {
    const { run } = this;
    const seconds = new Map();
    for (let item = 0; item < run.tasks; item++) {
      seconds.set(column[item], (seconds.get(column[item]) ?? 0) + run.seconds(item));
    }
    const ranked = [...seconds.keys()].sort((a, b) => seconds.get(b) - seconds.get(a));
    const coloured = ranked.slice(0, SERIES).sort((a, b) => a - b);
    const series = new Map(coloured.map((text, i) => [text, i]));
    this.series = Uint8Array.from(column, (text, item) =>
      run.isTask(item) ? (series.get(text) ?? OTHER) : OTHER,
    );

    const names = coloured.map((text) => run.texts[text] ?? "no label");
    if (ranked.length > SERIES) names.push(counted(ranked.length - SERIES, "other"));
    this.buttons = names.map((name, i) => {
      const shape = h("span", { class: `series-${i}`, "aria-hidden": true }, SHAPES[i]);
      return h(
        "button",
        { onclick: () => this.#isolate(this.#only === i ? null : i) },
        shape,
        name,
      );
    });
    $("categories").replaceChildren(...this.buttons);
    this.#isolate(null);
  }

  #isolate(series) {
    this.#only = series;
    this.buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === series));
    this.dispatchEvent(new Event("change"));
  }
}

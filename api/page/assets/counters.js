// Memory and energy over time, under the timeline and in step with it. Each has a chart of its own.

const COUNTER_HEIGHT = 46;
const MOST_MEMORY_CHARTS = 3;

function showCounters(counters, shared) {
  const peak = ({ values }) => values.reduce((a, b) => Math.max(a, b), 0);
  const all = counters.map((counter) => ({ ...counter, peak: peak(counter) }));
  const nodes = all.filter(({ unit }) => unit === "bytes");
  const choices = nodes.length > MOST_MEMORY_CHARTS ? nodes : null;
  const fullest = nodes.toSorted((a, b) => b.peak - a.peak).slice(0, MOST_MEMORY_CHARTS);
  for (const node of nodes) if (fullest.includes(node)) new CounterChart(node, choices, shared);
  for (const other of all) if (other.unit !== "bytes") new CounterChart(other, null, shared);
}

class CounterChart {
  /** With `choices`, the chart can be turned to any of them. */
  constructor(counter, choices, { view, theme }) {
    this.view = view;
    this.caption = h("small");
    this.holder = h("div", { class: "chart", role: "img" });
    const name = choices ? this.#chooser(counter, choices) : h("span", {}, counter.title);
    const heading = h("div", { title: counter.title }, name, this.caption);
    $("counters").append(h("div", { class: "counter" }, heading, this.holder));

    const colour = () => theme.series[counter.unit === "bytes" ? 0 : 1];
    const options = {
      width: this.holder.clientWidth,
      height: COUNTER_HEIGHT,
      padding: [4, 0, 0, 0],
      legend: { show: false },
      cursor: { show: false },
      axes: [{ show: false }, { show: false }],
      scales: {
        x: { time: false, range: () => [view.from, view.to] },
        y: { range: () => [0, this.counter.peak || 1] },
      },
      series: [
        {},
        { stroke: colour, fill: () => `${colour()}38`, width: 1, points: { show: false } },
      ],
    };
    this.plot = new uPlot(options, [[], []], this.holder);
    this.#show(counter);

    const follow = () =>
      this.plot.batch(() => this.plot.setScale("x", { min: view.from, max: view.to }));
    view.addEventListener("change", oncePerFrame(follow));
    theme.addEventListener("change", () => this.plot.redraw());
    // The lanes may have a scroll bar, so it is their canvas that sets the width.
    new ResizeObserver(() => {
      this.holder.style.width = `${$("canvas").clientWidth}px`;
      this.plot.setSize({ width: $("canvas").clientWidth, height: COUNTER_HEIGHT });
    }).observe($("canvas"));
    steerView(this.holder, view);
    tooltip(this.holder, (x) =>
      this.#describe(view.from + (x / this.holder.clientWidth) * view.span),
    );
  }

  #chooser(counter, choices) {
    const onchange = ({ target }) => this.#show(choices[target.value]);
    const options = choices.map(({ title }, value) => h("option", { value }, title));
    const select = h("select", { "aria-label": "Memory node", onchange }, options);
    select.value = choices.indexOf(counter);
    return select;
  }

  #amount(value) {
    return quantity(value, this.counter.unit === "bytes" ? BYTE_UNITS : JOULE_UNITS);
  }

  #show(counter) {
    this.counter = counter;
    const { title, unit, times, values, peak, mark } = counter;
    this.caption.textContent = `${unit === "bytes" ? "peak" : "total"} ${this.#amount(peak)}, ${mark}`;
    this.holder.setAttribute("aria-label", `${title} over time: ${this.caption.textContent}`);
    // Steps are given as a line through both their corners, since uPlot thins only lines to pixels.
    const [xs, ys] = [[Math.min(this.view.least, times[0])], [0]];
    times.forEach((time, i) => {
      if (values[i] === ys.at(-1)) return;
      xs.push(time, time);
      ys.push(ys.at(-1), values[i]);
    });
    xs.push(Math.max(this.view.most, xs.at(-1)));
    ys.push(ys.at(-1));
    this.plot.setData([xs, ys]);
  }

  #describe(time) {
    const { title, times, values, mark } = this.counter;
    const value = values[bisect(times.length, (i) => times[i] > time) - 1] ?? 0;
    return [title, `${this.#amount(value)} at ${instant(time, this.view.span / 1000)}, ${mark}`];
  }
}

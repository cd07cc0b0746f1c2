// Each task's predicted duration against what it took, on logarithmic axes.

const PREDICTIONS_HEIGHT = 280;
const POINT_SPACING = 4;
const WORST_PREDICTED = 4;

class Predictions {
  /** The points that were drawn, as [x, y, item] in the plot's CSS pixels. */
  #points = [];

  constructor(shared) {
    Object.assign(this, shared);
    const { run, theme, legend, matches, selection } = shared;
    this.items = [];
    for (let item = 0; item < run.tasks; item++) {
      if (run.predicted[item] > 0 && run.seconds(item) > 0) this.items.push(item);
    }
    if (!this.items.length) {
      $("predictions-note").textContent = "No task had a prediction.";
      return;
    }
    this.#describe();

    const holder = $("scatter");
    const size = () => ({ width: holder.clientWidth, height: PREDICTIONS_HEIGHT });
    const plot = new uPlot({ ...size(), ...this.#options() }, [[], []], holder);
    this.ring = plot.over.appendChild(h("div", { class: "ring", hidden: "" }));
    new ResizeObserver(() => holder.clientWidth === plot.width || plot.setSize(size())).observe(
      holder,
    );
    for (const source of [theme, legend, matches])
      source.addEventListener("change", () => plot.redraw(false));
    selection.addEventListener("change", () => this.#placeRing(plot));

    tooltip(plot.over, (x, y) => {
      const item = this.#itemAt(x, y);
      return item === null ? null : run.brief(item);
    });
    plot.over.addEventListener("click", (event) => {
      const item = this.#itemAt(...within(plot.over, event));
      if (item !== null) selection.goTo(item);
    });
  }

  /** What the chart shows, in words, and its worst points as buttons. */
  #describe() {
    const { run, items, selection } = this;
    const excess = (item) => run.seconds(item) - run.predicted[item];
    const isClose = (item) => Math.abs(Math.log2(run.seconds(item) / run.predicted[item])) <= 1;
    const close = Math.floor((100 * items.filter(isClose).length) / items.length);
    $("predictions-note").textContent =
      `${close}% of ${counted(items.length, "prediction")} were within a factor of two (dashed).` +
      (run.timesAre === "modelled" ? " On the virtual clock both axes are modelled." : "");
    const worst = items
      .filter((item) => !isClose(item))
      .sort((a, b) => Math.abs(excess(b)) - Math.abs(excess(a)))
      .slice(0, WORST_PREDICTED);
    $("worst").hidden = !worst.length;
    for (const item of worst) {
      const off = `${excess(item) > 0 ? "+" : "−"}${duration(Math.abs(excess(item)))}`;
      const text = `${run.nameOf(item)} ${run.id[item]}: ${off}`;
      $("worst").append(h("button", { onclick: () => selection.goTo(item) }, text));
    }
  }

  #options() {
    const { run, theme, items } = this;
    let [least, most] = [Infinity, 0];
    for (const item of items) {
      least = Math.min(least, run.predicted[item], run.seconds(item));
      most = Math.max(most, run.predicted[item], run.seconds(item));
    }
    this.range = [least / 2, most * 2];
    const factors = most / least > 100 ? [1] : [1, 2, 5];
    const ticks = Array.from({ length: 16 }, (_, i) => 10 ** (i - 9))
      .flatMap((power) => factors.map((factor) => factor * power))
      .filter((tick) => tick >= this.range[0] && tick <= this.range[1]);
    const axis = (label, size) => ({
      label,
      size,
      labelSize: 18,
      font: theme.font,
      labelFont: theme.font,
      stroke: () => theme.muted,
      grid: { stroke: () => theme.rule, width: 1 },
      ticks: { show: false },
      splits: () => ticks,
      filter: (_, splits) => splits,
      values: () => ticks.map(duration),
    });
    const scale = { time: false, distr: 3, range: () => this.range };
    return {
      legend: { show: false },
      cursor: { show: false },
      scales: { x: scale, y: scale },
      axes: [axis("predicted, modelled", 22), axis(`actual, ${run.timesAre}`, 52)],
      series: [{}, {}],
      hooks: { draw: [(plot) => this.#draw(plot)] },
    };
  }

  #position(plot, item) {
    return [
      plot.valToPos(this.run.predicted[item], "x"),
      plot.valToPos(this.run.seconds(item), "y"),
    ];
  }

  #draw(plot) {
    const { ctx: context, bbox } = plot;
    const { theme, legend, matches } = this;
    context.save();
    context.beginPath();
    context.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    context.clip();
    context.setTransform(uPlot.pxRatio, 0, 0, uPlot.pxRatio, bbox.left, bbox.top);
    Object.assign(context, { strokeStyle: theme.muted, lineWidth: 1, font: theme.symbols });
    Object.assign(context, { textAlign: "center", textBaseline: "middle" });
    for (const factor of [0.5, 1, 2]) {
      context.setLineDash(factor === 1 ? [] : [3, 4]);
      context.beginPath();
      for (const x of this.range)
        context.lineTo(plot.valToPos(x, "x"), plot.valToPos(factor * x, "y"));
      context.stroke();
    }

    // A point that would only cover one of its own category is left out.
    const taken = new Set();
    this.#points = [];
    for (const item of this.items) {
      if (matches.isDimmed(item)) continue;
      const [[x, y], series] = [this.#position(plot, item), legend.series[item]];
      const cell = (series << 24) | ((x / POINT_SPACING) << 12) | (y / POINT_SPACING);
      if (taken.has(cell)) continue;
      taken.add(cell);
      this.#points.push([x, y, item]);
      context.fillStyle = theme.series[series];
      context.fillText(SHAPES[series], x, y);
    }
    context.restore();
    this.#placeRing(plot);
  }

  #placeRing(plot) {
    const { item } = this.selection;
    this.ring.hidden = !this.items.includes(item);
    if (this.ring.hidden) return;
    const [x, y] = this.#position(plot, item);
    Object.assign(this.ring.style, { left: `${x}px`, top: `${y}px` });
  }

  #itemAt(x, y) {
    let [best, least] = [null, 2 * POINTER_SLACK];
    for (const [across, down, item] of this.#points) {
      const distance = Math.hypot(across - x, down - y);
      if (distance < least) [best, least] = [item, distance];
    }
    return best;
  }
}

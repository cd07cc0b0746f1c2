// The timeline's answers to the pointer and the keyboard. `painter.js` draws it.

const MOST_TALL_LANES = 16;
const POINTER_SLACK = 4;
const ZOOM_STEP = 1.6;
const PAN_STEP = 0.15;

/** Dragging pans, as does scrolling sideways. Pinching, or the wheel with Ctrl, zooms. */
function steerView(element, view, onClick = () => {}) {
  let drag = null;
  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    element.setPointerCapture(event.pointerId);
    drag = { x: event.clientX, from: view.from, hasMoved: false };
  });
  element.addEventListener("pointermove", (event) => {
    if (!drag) return;
    drag.hasMoved ||= Math.abs(event.clientX - drag.x) > POINTER_SLACK;
    if (drag.hasMoved) view.place(drag.from, (event.clientX - drag.x) / element.clientWidth);
  });
  element.addEventListener("pointerup", (event) => {
    if (drag && !drag.hasMoved) onClick(...within(element, event));
  });
  element.addEventListener("lostpointercapture", () => (drag = null));
  const onWheel = (event) => {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const [across, down, width] = [
      event.deltaX * pixels,
      event.deltaY * pixels,
      element.clientWidth,
    ];
    if (event.ctrlKey || event.metaKey) {
      view.zoom(Math.exp(-clamp(down, -50, 50) / 100), within(element, event)[0] / width);
    } else if (Math.abs(across) > Math.abs(down)) view.pan(across / width);
    else if (event.shiftKey) view.pan(down / width);
    else return;
    event.preventDefault();
  };
  element.addEventListener("wheel", onWheel, { passive: false });
}

class Timeline {
  canvas = $("canvas");
  scroller = $("lanes");

  constructor(shared) {
    Object.assign(this, shared);
    const { run, view, theme, legend, matches, selection } = shared;
    this.laneHeight = run.lanes.length > MOST_TALL_LANES ? 15 : 26;
    this.scroller.style.setProperty("--lane", `${this.laneHeight}px`);
    $("axis-name").textContent = `time, ${run.timesAre}`;
    for (const { group, name } of run.lanes) {
      $("lane-names").append(h("li", { class: group % 2 ? "band" : "", title: name }, name));
    }

    const redraw = oncePerFrame(() => this.#draw());
    for (const source of [view, theme, legend, matches, selection])
      source.addEventListener("change", redraw);
    selection.addEventListener("details", redraw);
    selection.addEventListener("change", () => {
      if (selection.item !== null) announce(run.brief(selection.item).join(", "));
    });
    selection.addEventListener("reveal", () => this.#reveal());
    this.scroller.addEventListener("scroll", redraw);
    new ResizeObserver(redraw).observe(this.scroller);
    this.#listenToPointer();
    this.#listenToKeys();
    this.#draw();
  }

  #draw() {
    const { from, to, span } = this.view;
    new Painter(this).paint();
    $("range").textContent = `${instant(from, span / 100)} to ${instant(to, span / 100)}`;
  }

  #listenToPointer() {
    const { canvas, view, run, selection } = this;
    const laneAt = (y) => Math.floor((y - AXIS_HEIGHT + this.scroller.scrollTop) / this.laneHeight);
    const itemAt = (x, y) => {
      const pixel = view.span / canvas.clientWidth;
      const lane = y > AXIS_HEIGHT ? run.lanes[laneAt(y)] : null;
      return lane?.nearest(view.from + x * pixel, POINTER_SLACK * pixel) ?? null;
    };
    steerView(canvas, view, (x, y) => selection.choose(itemAt(x, y)));
    tooltip(canvas, (x, y) => {
      const item = itemAt(x, y);
      return item === null ? null : run.brief(item);
    });
    canvas.addEventListener("dblclick", (event) => {
      if (selection.item !== null) this.#frame();
      else view.zoom(ZOOM_STEP ** 2, within(canvas, event)[0] / canvas.clientWidth);
    });
    $("zoom-in").addEventListener("click", () => this.#zoom(ZOOM_STEP));
    $("zoom-out").addEventListener("click", () => this.#zoom(1 / ZOOM_STEP));
    $("zoom-fit").addEventListener("click", view.fit);
  }

  #listenToKeys() {
    const { view, run, selection } = this;
    const [zoomIn, zoomOut] = [ZOOM_STEP, 1 / ZOOM_STEP].map((factor) => () => this.#zoom(factor));
    const [left, right] = [-PAN_STEP, PAN_STEP].map((share) => () => view.pan(share));
    const items = () => run.lanes[this.#lane()].items;
    const along = (its, direction) => () => selection.stepAlong(its(), direction);
    const [critical, found] = [() => run.critical, () => this.matches.items];
    onKeys(
      document,
      {
        w: zoomIn,
        "+": zoomIn,
        "=": zoomIn,
        s: zoomOut,
        "-": zoomOut,
        a: left,
        "Shift+ArrowLeft": left,
        d: right,
        "Shift+ArrowRight": right,
        0: view.fit,
        f: () => this.#frame(),
        ArrowLeft: along(items, -1),
        ArrowRight: along(items, 1),
        "[": along(critical, -1),
        "]": along(critical, 1),
        p: along(found, -1),
        n: along(found, 1),
      },
      (event) => isOutsideFields(event) && !event.target.matches(".table"),
    );
    // These keys also scroll the page and press buttons, so they must be meant for the timeline.
    onKeys(
      document,
      {
        ArrowUp: () => this.#stepAcross(-1),
        ArrowDown: () => this.#stepAcross(1),
        Home: () => this.#goTo(items()[0]),
        End: () => this.#goTo(items().at(-1)),
        Enter: () => $("explanation").focus(),
        Escape: () => selection.choose(null),
      },
      ({ target }) =>
        target === this.scroller || (target === document.body && selection.item !== null),
    );
  }

  /** About the chosen item if it is in sight, and otherwise about the middle. */
  #zoom(factor) {
    const { view, run, selection } = this;
    const share =
      selection.item === null ? -1 : (run.middle(selection.item) - view.from) / view.span;
    view.zoom(factor, share >= 0 && share <= 1 ? share : 0.5);
  }

  #frame() {
    const { item } = this.selection;
    if (item !== null) this.view.place(this.run.middle(item), 0.5, 5 * this.run.seconds(item));
  }

  #goTo(item) {
    if (item !== undefined) this.selection.goTo(item);
  }

  /** The one that the arrow keys move in: that of the chosen item, or of the first task. */
  #lane() {
    return this.run.laneOf[this.selection.item ?? 0];
  }

  /** Idle lanes are passed over. The first is the critical path's, which has keys of its own. */
  #stepAcross(direction) {
    const { lanes, middle } = this.run;
    const { item } = this.selection;
    if (item === null) return this.#goTo(lanes[this.#lane()].nearest(this.view.from));
    let lane = this.#lane() + direction;
    while (lanes[lane]?.items.length === 0) lane += direction;
    if (lane > 0) this.#goTo(lanes[lane]?.nearest(middle(item)));
  }

  /** Move no more than it takes to see the chosen item. */
  #reveal() {
    const { run, view, scroller, laneHeight } = this;
    const { item } = this.selection;
    const [seconds, pixel] = [run.seconds(item), view.span / this.canvas.clientWidth];
    if (seconds > 0 && seconds < 3 * pixel) view.place(run.middle(item), 0.5, 40 * seconds);
    else if (run.start[item] < view.from || run.end[item] > view.to)
      view.place(run.middle(item), 0.5);
    const top = run.laneOf[item] * laneHeight;
    const least = top + laneHeight + AXIS_HEIGHT - scroller.clientHeight;
    scroller.scrollTop = clamp(scroller.scrollTop, least, top);
  }
}

// One frame of the timeline. Its cost follows the pixels, not the tasks: only the lanes in sight are
// drawn, and narrow items are gathered into columns, as high as the lane was busy.

const AXIS_HEIGHT = 24;
const TICK_SPACING = 110;
const COLUMN_WIDTH = 2;
const NARROWEST_NAMED_BAR = 26;
const BUSY_LEVELS = 4;
const MOST_ARROWS = 200;
const SHORTEST_ARROW = 8;

class Painter {
  constructor(timeline) {
    const { run, view, theme, legend, matches, selection, laneHeight, canvas, scroller } = timeline;
    Object.assign(this, { run, view, theme, legend, matches, selection, laneHeight });
    [this.width, this.height] = [canvas.parentElement.clientWidth, scroller.clientHeight];
    this.scrolled = scroller.scrollTop;
    this.inset = laneHeight > 16 ? 3 : 1;
    this.barHeight = laneHeight - 2 * this.inset;
    this.context = blank(canvas, this.width, this.height);
    Object.assign(this.context, { font: theme.font, textBaseline: "middle" });
  }

  x = (time) => ((time - this.view.from) / this.view.span) * this.width;
  time = (x) => this.view.from + (x / this.width) * this.view.span;
  top = (lane) => AXIS_HEIGHT + lane * this.laneHeight - this.scrolled;

  paint() {
    const { lanes } = this.run;
    const first = Math.max(0, Math.floor(this.scrolled / this.laneHeight));
    const inSight = lanes.slice(first, first + Math.ceil(this.height / this.laneHeight) + 1);
    const step = roundStep((this.view.span * TICK_SPACING) / this.width);
    const ticks = [];
    for (let n = Math.ceil(this.view.from / step); n * step < this.view.to; n++)
      ticks.push(n * step);

    inSight.forEach((lane, i) => {
      if (lane.group % 2)
        this.#fill(this.theme.band, 0, this.top(first + i), this.width, this.laneHeight);
    });
    for (const tick of ticks)
      this.#fill(this.theme.rule, Math.round(this.x(tick)), 0, 1, this.height);
    inSight.forEach((lane, i) => {
      const y = this.top(first + i) + this.inset;
      this.#items(lane, y);
      this.#marks(lane.critical, (left, width) => this.#underline(left, width, y));
      this.#marks(lane.skipped, (left, width) => this.#sign("–", this.theme.muted, left, width, y));
      this.#marks(lane.failed, (left, width) => this.#sign("✕", this.theme.danger, left, width, y));
    });
    if (this.selection.item !== null) this.#selected(this.selection);
    this.#axis(ticks, step);
  }

  #fill(colour, ...box) {
    if (colour !== this.colour) this.context.fillStyle = this.colour = colour;
    this.context.fillRect(...box);
  }

  #text(colour, text, x, y) {
    this.context.fillStyle = this.colour = colour;
    this.context.fillText(text, x, y);
  }

  #colourOf(item) {
    return this.matches.isDimmed(item)
      ? this.theme.rule
      : this.theme.series[this.legend.series[item]];
  }

  /** An item's left and right, cut to a little more than the canvas. */
  #edges(item) {
    return [this.run.start[item], this.run.end[item]].map((time) =>
      clamp(this.x(time), -4, this.width + 4),
    );
  }

  #items(lane, y) {
    const { items, busy } = lane;
    const seconds = (COLUMN_WIDTH * this.view.span) / this.width;
    const isNarrow = (i) => busy[i + 1] - busy[i] < seconds;
    const [last, bars] = [lane.firstStartingFrom(this.view.to), []];
    for (let i = lane.firstEndingFrom(this.view.from); i < last;) {
      if (!isNarrow(i)) {
        bars.push(items[i++]);
        continue;
      }
      // Columns are fixed in time, not on the screen, so that they do not flicker in a pan.
      const from = Math.floor(this.run.start[items[i]] / seconds) * seconds;
      let next = Math.max(i + 1, lane.firstStartingFrom(from + seconds));
      if (!isNarrow(next - 1)) next--;
      const halfway = (busy[i] + busy[next]) / 2;
      const typical = i + bisect(next - i - 1, (n) => busy[i + n + 1] >= halfway);
      this.#column(items[typical], from, (busy[next] - busy[i]) / seconds, y);
      i = next;
    }
    // A match shows however short it is, and whatever shares its column.
    const { isDimmed, byLane } = this.matches;
    for (const item of bars) if (isDimmed(item)) this.#bar(item, y);
    this.#marks(byLane.get(lane), (left, width, item) =>
      this.#fill(this.#colourOf(item), left, y, Math.max(width, COLUMN_WIDTH), this.barHeight),
    );
    for (const item of bars) if (!isDimmed(item)) this.#bar(item, y);
  }

  #column(typical, time, busyShare, y) {
    const level = clamp(Math.ceil(BUSY_LEVELS * busyShare), 1, BUSY_LEVELS);
    const height = Math.round((this.barHeight * level) / BUSY_LEVELS);
    const [left, top] = [Math.round(this.x(time)), y + this.barHeight - height];
    this.#fill(this.#colourOf(typical), left, top, COLUMN_WIDTH, height);
  }

  #bar(item, y) {
    const [left, right] = this.#edges(item).map(Math.round);
    const width = Math.max(1, right - left - (right - left > 3));
    this.#fill(this.#colourOf(item), left, y, width, this.barHeight);
    if (width < NARROWEST_NAMED_BAR || this.matches.isDimmed(item)) return;
    const [name, from] = [this.run.nameOf(item), Math.max(left, 0) + 4];
    const texts = this.run.isTask(item) ? [`${name} ${this.run.id[item]}`, name] : [name];
    const text = texts.find((one) => from + this.context.measureText(one).width < right - 3);
    if (text) this.#text(this.theme.onSeries, text, from, y + this.barHeight / 2);
  }

  /** `draw(left, width, first)` over those of some items that are in sight. Neighbours are joined. */
  #marks(items, draw) {
    const { start, end } = this.run;
    const firstEndingAfter = (x) => bisect(items.length, (n) => end[items[n]] >= this.time(x));
    const startsBy = (i, x) => i < items.length && start[items[i]] <= this.time(x);
    for (let i = firstEndingAfter(0); startsBy(i, this.width);) {
      const [left, first] = [Math.round(this.#edges(items[i])[0]), items[i]];
      let right = left;
      do {
        right = Math.max(right + 1, Math.round(this.#edges(items[i])[1]));
        i = Math.max(i + 1, firstEndingAfter(right));
      } while (right < this.width && startsBy(i, right + 1));
      draw(left, right - left, first);
    }
  }

  #underline(left, width, y) {
    this.#fill(this.theme.ink, left, y + this.barHeight, width, Math.max(2, this.inset));
  }

  #sign(sign, colour, left, width, y) {
    const [middle, size] = [left + width / 2, Math.max(width, 12)];
    this.#fill(colour, middle - size / 2, y, size, this.barHeight);
    this.#text(
      this.theme.card,
      sign,
      middle - this.context.measureText(sign).width / 2,
      y + this.barHeight / 2 + 0.5,
    );
  }

  #selected({ item, details }) {
    const itemsOf = (ids = []) =>
      ids.slice(0, MOST_ARROWS).flatMap((id) => this.run.itemOf.get(id) ?? []);
    const [before, after] = [itemsOf(details?.before), itemsOf(details?.after)];
    for (const other of [...before, ...after]) this.#outline(other, 1);
    for (const stage of this.run.stages.get(item) ?? []) this.#outline(stage, 2);
    this.#outline(item, 3);
    const last = this.run.itemOf.get(details?.heldBy.dependency ?? NaN);
    for (const other of before) this.#arrow(other, item, [], other === last ? 3 : 1.25);
    for (const other of after) this.#arrow(item, other, [4, 3], 1.25);
  }

  /** In ink on a wider stroke of the background, so that it shows on any colour. */
  #stroke(path, lineWidth, dashes = []) {
    const { context, theme } = this;
    Object.assign(context, { strokeStyle: theme.card, lineWidth: lineWidth + 2 }).stroke(path);
    context.setLineDash(dashes);
    Object.assign(context, { strokeStyle: theme.ink, lineWidth }).stroke(path);
    context.setLineDash([]);
  }

  #outline(item, lineWidth) {
    const [left, right] = this.#edges(item);
    const path = new Path2D();
    const y = this.top(this.run.laneOf[item]) + this.inset;
    path.rect(left - 0.5, y - 0.5, Math.max(2, right - left), this.barHeight + 1);
    this.#stroke(path, lineWidth);
  }

  #arrow(from, to, dashes, lineWidth) {
    const y = (item) => this.top(this.run.laneOf[item]) + this.laneHeight / 2;
    const [x0, y0, x1, y1] = [this.#edges(from)[1], y(from), this.#edges(to)[0], y(to)];
    const bow = y0 === y1 ? Math.min(this.laneHeight, (x1 - x0) / 3) : 0;
    const lead = y0 === y1 ? (x1 - x0) / 3 : 24;
    const [shaft, head] = [new Path2D(), new Path2D()];
    shaft.moveTo(x0, y0);
    shaft.bezierCurveTo(x0 + lead, y0 - bow, x1 - lead, y1 - bow, x1 - 3, y1);
    head.moveTo(x1 - 6, y1 - 3.5);
    head.lineTo(x1 - 1, y1);
    head.lineTo(x1 - 6, y1 + 3.5);
    if (y0 === y1 && x1 - x0 < SHORTEST_ARROW) return;
    this.#stroke(shaft, lineWidth, dashes);
    this.#stroke(head, 1.5);
  }

  #axis(ticks, step) {
    this.#fill(this.theme.card, 0, 0, this.width, AXIS_HEIGHT);
    this.#fill(this.theme.rule, 0, AXIS_HEIGHT - 1, this.width, 1);
    for (const tick of ticks) {
      const [x, text] = [Math.round(this.x(tick)), instant(tick, step)];
      this.#fill(this.theme.rule, x, 6, 1, AXIS_HEIGHT - 6);
      if (x + 5 + this.context.measureText(text).width > this.width) continue;
      this.#text(this.theme.muted, text, x + 5, AXIS_HEIGHT / 2);
    }
  }
}

// The run that the panels show, and the state that they share.
//
// An *item* is anything on the timeline: a task, an acquire, a transfer or a recovery. It is an index
// into the columns that `timeline.py` makes, in which the tasks come first.

/** The first of `n` indices for which `isPast` holds, or `n`. */
function bisect(n, isPast) {
  let low = 0;
  for (let high = n; low < high;) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** One row of the timeline, with its items in order of starting. */
class Lane {
  constructor([group, name, items], run) {
    Object.assign(this, { group, name, items, run });
    /** The latest end so far. Unlike the ends, it is in order even if items overlap. */
    this.reach = new Float64Array(items.length);
    /** The sum of the durations before each item. */
    this.busy = new Float64Array(items.length + 1);
    items.forEach((item, i) => {
      this.reach[i] = Math.max(run.end[item], this.reach[i - 1] ?? -Infinity);
      this.busy[i + 1] = this.busy[i] + run.seconds(item);
    });
    this.critical = items.filter((item) => run.isCritical[item]);
    this.skipped = items.filter((item) => run.troubled.get(item) === "skipped");
    this.failed = items.filter((item) => ["failed", "given up"].includes(run.troubled.get(item)));
  }

  firstEndingFrom(time) {
    return bisect(this.items.length, (i) => this.reach[i] >= time);
  }

  firstStartingFrom(time) {
    return bisect(this.items.length, (i) => this.run.start[this.items[i]] >= time);
  }

  /** The item at that time, or else the nearest within `slack` seconds, or null. */
  nearest(time, slack = Infinity) {
    const { start, end } = this.run;
    const next = this.firstStartingFrom(time);
    let best = null;
    for (const i of [next, this.firstEndingFrom(time), next - 1]) {
      const item = this.items[i];
      const distance = Math.max(0, start[item] - time, time - end[item]);
      if (distance <= slack) [best, slack] = [item, distance];
    }
    return best;
  }
}

class Run {
  #chunks = new Map();

  constructor(data, calls) {
    Object.assign(this, data);
    /** For each task of a tile of attention, all that tile's tasks. */
    this.stages = new Map();
    for (const { items } of calls.flatMap((call) => call.tiles))
      for (const item of items) this.stages.set(item, items);
    this.troubled = new Map(data.troubled);
    this.inexact = new Map(data.inexact);
    this.isCritical = new Uint8Array(this.start.length);
    for (const item of this.critical) this.isCritical[item] = 1;
    this.lanes = data.lanes.map((lane) => new Lane(lane, this));
    /** An item's own lane comes after the critical path's, and so overwrites it. */
    this.laneOf = new Int32Array(this.start.length);
    this.lanes.forEach((lane, i) => lane.items.forEach((item) => (this.laneOf[item] = i)));
    this.itemOf = new Map();
    this.id.forEach((id, item) => this.itemOf.set(id, item));
  }

  isTask = (item) => item < this.tasks;
  seconds = (item) => this.end[item] - this.start[item];
  middle = (item) => (this.start[item] + this.end[item]) / 2;
  nameOf = (item) => this.texts[this.name[item]];

  title(item) {
    const name = this.nameOf(item);
    if (this.isTask(item)) return `Task ${this.id[item]}: ${name}`;
    return name[0].toUpperCase() + name.slice(1);
  }

  /** A few lines, for a tooltip or a screen reader. */
  brief(item) {
    const seconds = this.seconds(item);
    const start = instant(this.start[item], Math.max(seconds / 10, 1e-6));
    return [
      this.title(item),
      this.texts[this.label[item]],
      this.lanes[this.laneOf[item]].name,
      `${duration(seconds)} from ${start}, ${this.inexact.get(item) ?? this.timesAre}`,
      this.predicted[item] > 0 && `predicted ${duration(this.predicted[item])}`,
      this.troubled.get(item),
      this.isCritical[item] && "on the critical path",
    ].filter(Boolean);
  }

  /** Its explanation, and the ids of what comes before and after it. */
  async details(item) {
    const n = Math.floor(item / this.chunkItems);
    if (!this.#chunks.has(n)) this.#chunks.set(n, unpack(`chunk-${n}`));
    const [sections, before, after, heldBy] = (await this.#chunks.get(n))[item % this.chunkItems];
    return { sections, before, after, heldBy };
  }
}

/** The stretch of time that the timeline and the counters show. */
class View extends EventTarget {
  static SHORTEST_SECONDS = 1e-7;

  constructor(run) {
    super();
    const first = run.earliest;
    const last = run.end.reduce((a, b) => Math.max(a, b));
    const margin = Math.max((last - first) / 200, View.SHORTEST_SECONDS);
    [this.least, this.most] = [first - margin, last + margin];
    this.fit();
  }

  get to() {
    return this.from + this.span;
  }

  /** Show `span` seconds, with `time` that share of the way across. */
  place(time, share, span = this.span) {
    this.span = clamp(span, View.SHORTEST_SECONDS, this.most - this.least);
    this.from = clamp(time - share * this.span, this.least, this.most - this.span);
    this.dispatchEvent(new Event("change"));
  }

  fit = () => this.place(this.least, 0, Infinity);
  pan = (share) => this.place(this.from, -share);
  zoom = (factor, share) => this.place(this.from + share * this.span, share, this.span / factor);
}

/** The chosen item, or null. */
class Selection extends EventTarget {
  item = null;
  details = null;

  constructor(run, view) {
    super();
    Object.assign(this, { run, view });
  }

  /** "change" is told at once, and "details" when they have been unpacked. */
  async choose(item) {
    [this.item, this.details] = [item, null];
    this.dispatchEvent(new Event("change"));
    const details = item === null ? null : await this.run.details(item);
    if (this.item !== item) return;
    this.details = details;
    this.dispatchEvent(new Event("details"));
  }

  /** Choose it, and have the timeline bring it into view. */
  goTo(item) {
    this.choose(item);
    this.dispatchEvent(new Event("reveal"));
  }

  /** Go to the next or the previous of some items, which are in order of starting. */
  stepAlong(items, direction) {
    const time = this.item === null ? this.view.from : this.run.start[this.item];
    const later = bisect(items.length, (i) => this.run.start[items[i]] >= time);
    const at = items.indexOf(this.item);
    const next = at >= 0 ? at + direction : direction > 0 ? later : later - 1;
    if (items.length) this.goTo(items[clamp(next, 0, items.length - 1)]);
  }
}

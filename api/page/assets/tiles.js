// Attention's scores for one head, queries down and keys across, with each tile in the colour and
// the texture of the worker that computed it, or if many did, of its device. What no task covers is hatched.

const GRID_HEIGHT = 260;
const GRID_MARGIN = { left: 58, top: 18 };
const MOST_PLACES_IN_KEY = 12;

/** Lines within a square of 8 pixels, as [x0, y0, x1, y1]. Their number is coprime to `SERIES`,
 * so that 35 places differ in colour or in texture. */
const TEXTURES = [
  [],
  [[3, 4, 5, 4]],
  [[0, 4, 8, 4]],
  [[4, 0, 4, 8]],
  [
    [2, 4, 6, 4],
    [4, 2, 4, 6],
  ],
];
const HATCHING = [[0, 8, 8, 0]];
const CROSSING = [...HATCHING, [0, 0, 8, 8]];
/** The place of a tile that a failure has left without a result. */
const SPOILED = -1;

function texture(background, colour, lines, lineWidth) {
  const canvas = h("canvas", { width: 8, height: 8 });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: background, lineWidth });
  context.fillRect(0, 0, 8, 8);
  for (const [x0, y0, x1, y1] of lines) {
    context.moveTo(x0, y0);
    context.lineTo(x1, y1);
  }
  Object.assign(context, { strokeStyle: colour }).stroke();
  return context.createPattern(canvas, "repeat");
}

const holds = ([from, to], n) => from <= n && n < to;

/** The number in a field, which is first brought within `length`. */
function indexIn(field, length) {
  field.max = length - 1;
  field.value = clamp(Math.floor(field.valueAsNumber) || 0, 0, length - 1);
  return field.valueAsNumber;
}

class TileGrid {
  canvas = $("grid");

  constructor(calls, shared) {
    Object.assign(this, { calls }, shared);
    const { run, theme, selection } = shared;
    this.placeOf = new Map();
    calls.forEach((call, n) => {
      for (const tile of call.tiles)
        for (const item of tile.items) this.placeOf.set(item, [n, tile]);
    });

    for (const id of ["call", "batch", "head"])
      $(id).addEventListener("change", () => this.#show());
    selection.addEventListener("change", () => this.#followSelection());
    new ResizeObserver(oncePerFrame(() => this.#draw())).observe(this.canvas.parentElement);
    theme.addEventListener("change", () => this.#show());
    this.#show();

    tooltip(this.canvas, (x, y) => {
      const tile = this.#tileAt(x, y);
      const where = (item) => `${run.title(item)} on ${run.lanes[run.laneOf[item]].name}`;
      return tile && [this.#describe(tile), ...tile.items.map(where)];
    });
    this.canvas.addEventListener("click", (event) => {
      this.#choose(this.#tileAt(...within(this.canvas, event)));
    });
    onKeys(this.canvas, {
      ArrowLeft: () => this.#step("keys", "queries", -1),
      ArrowRight: () => this.#step("keys", "queries", 1),
      ArrowUp: () => this.#step("queries", "keys", -1),
      ArrowDown: () => this.#step("queries", "keys", 1),
      Enter: () => this.#choose(this.#chosen() ?? this.tiles[0]),
    });
  }

  #describe({ queries, keys, step }) {
    const span = ([from, to]) => `${count(from)} to ${count(to - 1)}`;
    return `Queries ${span(queries)}, keys ${span(keys)}${step > 1 ? `, in steps of ${step}` : ""}`;
  }

  #chosen() {
    const tile = this.placeOf.get(this.selection.item)?.[1];
    return this.tiles.includes(tile) ? tile : null;
  }

  /** Choosing a tile again moves on to its next stage. */
  #choose(tile) {
    if (!tile) return;
    const next = tile.items.indexOf(this.selection.item) + 1;
    this.selection.goTo(tile.items[next % tile.items.length]);
    announce(`${this.#describe(tile)}, ${this.run.brief(this.selection.item).join(", ")}`);
  }

  /** To the nearest tile that lies that way along one axis, keeping as close as it can on the other. */
  #step(along, across, direction) {
    const from = this.#chosen();
    if (!from) return this.#choose(this.tiles[0]);
    const ahead = (tile) => direction * (tile[along][0] - from[along][0]);
    const aside = (tile) => Math.abs(tile[across][0] - from[across][0]);
    const onward = this.tiles.filter((tile) => ahead(tile) > 0);
    this.#choose(onward.sort((a, b) => aside(a) - aside(b) || ahead(a) - ahead(b))[0]);
  }

  #followSelection() {
    const [call, tile] = this.placeOf.get(this.selection.item) ?? [];
    if (!tile || this.tiles.includes(tile)) return this.#draw();
    $("call").value = call;
    if (!holds(tile.batch, $("batch").valueAsNumber)) $("batch").value = tile.batch[0];
    if (!holds(tile.heads, $("head").valueAsNumber)) $("head").value = tile.heads[0];
    this.#show();
  }

  #show() {
    const { calls } = this;
    this.call = calls[indexIn($("call"), calls.length)];
    const batch = indexIn($("batch"), this.call.grid[0]);
    const head = indexIn($("head"), this.call.grid[1]);
    $("call-title").textContent =
      `${this.call.title}. The page has ${counted(calls.length, "call")}.`;
    // Dilated patterns overlap. The coarser go underneath.
    this.tiles = this.call.tiles
      .filter((tile) => holds(tile.batch, batch) && holds(tile.heads, head))
      .sort((a, b) => b.step - a.step);

    const { theme } = this;
    const used = this.#findPlaces();
    const fillOf = (n) =>
      texture(theme.devices[n % SERIES], theme.onDevice, TEXTURES[n % TEXTURES.length], 2);
    this.fills = new Map(used.map((place) => [place, fillOf(place)]));
    this.fills.set(SPOILED, texture(theme.danger, theme.card, CROSSING, 0.75));
    this.hatching = texture(theme.band, `${theme.muted}80`, HATCHING, 0.75);
    this.#showKey(used);
    this.#draw();
  }

  /** Give each tile its `places`, which are numbers of workers' lanes or of devices, and return all
   * those that are used. */
  #findPlaces() {
    const { run, tiles } = this;
    const isSpoiled = (tile) =>
      tile.items.some((x) => ["failed", "skipped"].includes(run.troubled.get(x)));
    const lanesOf = (tile) => [...new Set(tile.items.map((item) => run.laneOf[item] - 1))];
    const all = (of) =>
      [...new Set(tiles.filter((x) => !isSpoiled(x)).flatMap(of))].sort((a, b) => a - b);
    const devicesOf = (tile) => tile.devices;
    const byWorker = all(lanesOf).length <= MOST_PLACES_IN_KEY || all(devicesOf).length === 1;
    const placesOf = byWorker ? lanesOf : devicesOf;
    this.nameOf = (n) => (byWorker ? run.lanes[n + 1].name : run.devices[n]);
    for (const tile of tiles) tile.places = isSpoiled(tile) ? [SPOILED] : placesOf(tile);
    return all(placesOf);
  }

  #showKey(places) {
    const entry = (fill, text) => {
      const swatch = h("canvas", { "aria-hidden": true });
      Object.assign(blank(swatch, 16, 16), { fillStyle: fill }).fillRect(0, 0, 16, 16);
      return h("li", {}, swatch, text);
    };
    const counting = (place, name) => {
      const tiles = this.tiles.filter((tile) => tile.places.includes(place)).length;
      return tiles ? [entry(this.fills.get(place), `${name} (${count(tiles)})`)] : [];
    };
    const entries = places.slice(0, MOST_PLACES_IN_KEY).flatMap((n) => counting(n, this.nameOf(n)));
    const others = places.length - entries.length;
    if (others) entries.push(h("li", {}, `and ${counted(others, "other")}`));
    entries.push(...counting(SPOILED, "lost to a failure"));
    const hidden = this.run.isWhole ? "hidden, so skipped" : "skipped, or missing";
    $("grid-key").replaceChildren(...entries, entry(this.hatching, hidden));
  }

  /** The tile's [x, y, width, height] on the canvas. */
  #box({ queries, keys }) {
    const [across, down] = [this.width / this.call.grid[3], GRID_HEIGHT / this.call.grid[2]];
    const [left, right] = keys.map((key) => Math.round(GRID_MARGIN.left + key * across));
    const [top, bottom] = queries.map((query) => Math.round(GRID_MARGIN.top + query * down));
    return [left, top, Math.max(1, right - left), Math.max(1, bottom - top)];
  }

  #tileAt(x, y) {
    return this.tiles.findLast((tile) => {
      const [left, top, width, height] = this.#box(tile);
      return holds([left, left + width], x) && holds([top, top + height], y);
    });
  }

  #draw() {
    const { theme } = this;
    const { left, top } = GRID_MARGIN;
    const [, , queries, keys] = this.call.grid;
    const room = this.canvas.parentElement.clientWidth - left - 2;
    this.width = Math.max(1, Math.min(room, Math.round(GRID_HEIGHT * Math.max(1, keys / queries))));
    const context = blank(this.canvas, left + this.width + 2, top + GRID_HEIGHT + 2);
    context.fillStyle = this.hatching;
    context.fillRect(left, top, this.width, GRID_HEIGHT);

    Object.assign(context, { strokeStyle: theme.card, lineWidth: 1 });
    for (const tile of this.tiles) {
      const [x, y, width, height] = this.#box(tile);
      // Stages that ran in different places share the tile, in order from the left.
      const share = width / tile.places.length;
      tile.places.forEach((place, i) => {
        context.fillStyle = this.fills.get(place);
        context.fillRect(x + i * share, y, width - i * share, height);
      });
      if (Math.min(width, height) > 4) context.strokeRect(x + 0.5, y + 0.5, width, height);
    }
    if (this.#chosen()) {
      const box = this.#box(this.#chosen());
      Object.assign(context, { lineWidth: 6 }).strokeRect(...box);
      Object.assign(context, { strokeStyle: theme.ink, lineWidth: 2 }).strokeRect(...box);
    }

    Object.assign(context, { font: theme.font, fillStyle: theme.muted, textBaseline: "middle" });
    const write = (text, x, y, textAlign) =>
      Object.assign(context, { textAlign }).fillText(text, x, y);
    write("0", left, top / 2, "left");
    write("keys", left + this.width / 2, top / 2, "center");
    write(count(keys), left + this.width, top / 2, "right");
    write("0", left - 6, top + 6, "right");
    write("queries", left - 6, top + GRID_HEIGHT / 2, "right");
    write(count(queries), left - 6, top + GRID_HEIGHT - 6, "right");
  }
}

// Making elements and canvases. Text reaches the page only as text nodes, never as markup.

const $ = (id) => document.getElementById(id);

/** An element. Attributes named "on…" are listeners. */
function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** A section of the summary or of an explanation, less its title. */
function sectionBody([title, lines, header, rows]) {
  const body = lines.map((line) => h("p", {}, line));
  if (!header.length) return body;
  const isFigure = (cell) => /^[^\p{L}]*$|^[-+<>~]?\d/u.test(cell);
  const align = header.map((_, i) => (rows.every((row) => isFigure(row[i])) ? "figure" : "words"));
  const line = (cells, tag) =>
    h(
      "tr",
      {},
      cells.map((x, i) => h(tag, { class: align[i] }, x)),
    );
  const table = h(
    "table",
    {},
    h("thead", {}, line(header, "th")),
    h(
      "tbody",
      {},
      rows.map((row) => line(row, "td")),
    ),
  );
  if (rows.every((row) => /^\d+%$/.test(row.at(-1)))) addShareBars(table);
  const scroller = { class: "table", tabindex: 0, role: "group", "aria-label": title };
  return [...body, h("div", scroller, table)];
}

/** Draw the percentages in a table's last column. */
function addShareBars(table) {
  for (const row of table.tBodies[0].rows) {
    const bar = h("div");
    bar.style.width = row.lastChild.textContent;
    row.append(h("td", { class: "share", "aria-hidden": true }, bar));
  }
}

/** The JSON in an element that holds it gzipped, in base64. */
async function unpack(id) {
  const binary = atob($(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** The context of a cleared canvas of that many CSS pixels, at the screen's resolution. */
function blank(canvas, width, height) {
  const [across, down] = [width, height].map((x) => Math.round(x * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  }
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}

/** A function that has `draw` called before the next frame, once however often it is asked. */
function oncePerFrame(draw) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    requestAnimationFrame(() => {
      isDue = false;
      draw();
    });
  };
}

/** Where a pointer is, within an element. */
function within(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/** Append a button for each of the first values, and one that appends as many again. */
function appendSome(list, values, buttonFor, atOnce) {
  const buttons = values.slice(0, atOnce).map(buttonFor);
  const onclick = ({ target }) => {
    target.remove();
    appendSome(list, values.slice(atOnce), buttonFor, atOnce)[0].focus();
  };
  const left = values.length - buttons.length;
  list.append(...buttons, left ? h("button", { onclick }, `${count(left)} more…`) : "");
  return buttons;
}

const isOutsideFields = ({ target }) => !target.matches("input, select");

/** Keys are named as in `KeyboardEvent.key`, arrows also as "Shift+ArrowLeft". */
function onKeys(element, actions, applies = () => true) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.defaultPrevented || !applies(event)) return;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action = (event.shiftKey && actions[`Shift+${key}`]) || actions[key];
    if (!action) return;
    event.preventDefault();
    action();
  });
}

/** `describe(x, y)` gives the lines to show beside the pointer, or nothing. */
function tooltip(element, describe) {
  const tip = $("tooltip");
  element.addEventListener("pointerleave", () => (tip.hidden = true));
  element.addEventListener("pointermove", (event) => {
    const lines = event.buttons ? null : describe(...within(element, event));
    tip.hidden = !lines;
    element.classList.toggle("pointing", !!lines);
    if (!lines) return;
    tip.replaceChildren(...lines.map((line) => h("div", {}, line)));
    const { clientX: x, clientY: y } = event;
    const isLow = y + 16 + tip.offsetHeight > innerHeight;
    tip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${isLow ? y - 8 - tip.offsetHeight : y + 16}px`;
  });
}

/** Tell a screen reader. */
function announce(text) {
  $("announcement").textContent = text;
}

// The panel that explains the chosen item, and the ways to choose one by its id.

const LINKS_AT_ONCE = 24;

class Explanation {
  constructor({ run, selection }) {
    Object.assign(this, { run, selection });
    selection.addEventListener("details", () => this.#show());
    this.#show();

    const field = $("task-id");
    field.addEventListener("input", () => field.setCustomValidity(""));
    $("go-to").addEventListener("click", () => this.#goToId(field));
    onKeys(field, { Enter: () => this.#goToId(field) });
    onKeys(document, { "/": () => field.focus() });
    field.addEventListener("focus", () => field.select());
    $("chosen").addEventListener("click", () => $("explanation").focus());
    onKeys($("explanation"), { Escape: () => $("lanes").focus() });
  }

  #goToId(field) {
    const text = field.value.trim();
    const item = /^\d+$/.test(text) ? this.run.itemOf.get(Number(text)) : undefined;
    field.setCustomValidity(
      item === undefined ? `This page has no task with the id "${text}".` : "",
    );
    if (!field.reportValidity()) return;
    this.selection.goTo(item);
    $("lanes").focus();
  }

  #show() {
    const { run } = this;
    const { item, details } = this.selection;
    $("chosen").hidden = item === null;
    if (item === null) return this.#invite();
    const [title, ...facts] = run.brief(item);
    const [first, ...sections] = details.sections;
    const chips = h(
      "ul",
      { class: "chips" },
      facts.map((fact) => h("li", {}, fact)),
    );
    $("chosen").textContent = `${title} ↓`;
    $("explanation-title").textContent = first[0];
    $("explanation-body").replaceChildren(
      run.isTask(item) ? "" : chips, // A task's own words have all of that.
      ...sectionBody(first),
      this.#links("Depends on", details.before),
      this.#links(run.isTask(item) ? "Needed by" : "Done for", details.after),
      ...sections.map((one) => h("div", {}, h("h3", {}, one[0]), sectionBody(one))),
    );
  }

  /** With nothing chosen, offer the tasks that are most likely to matter. */
  #invite() {
    const { run } = this;
    const ids = (items) => items.filter(run.isTask).map((item) => run.id[item]);
    const longest = run.critical.toSorted((a, b) => run.seconds(b) - run.seconds(a)).slice(0, 6);
    $("explanation-title").textContent = "Explanation";
    $("explanation-body").replaceChildren(
      h(
        "p",
        { class: "hint" },
        "Choose a task to see what it waited for, and why it ran where it did.",
      ),
      this.#links("Failed or skipped", ids([...run.troubled.keys()])),
      this.#links("Longest on the critical path", ids(longest)),
    );
  }

  #links(title, ids) {
    if (!ids.length) return "";
    const list = h(
      "div",
      { class: "links", role: "group", "aria-label": title },
      h("h3", {}, title),
    );
    const addFrom = (first) => {
      const links = ids.slice(first, first + LINKS_AT_ONCE).map((id) => this.#link(id));
      const left = ids.length - first - links.length;
      const onclick = ({ target }) => {
        target.remove();
        addFrom(first + LINKS_AT_ONCE)[0].focus();
      };
      list.append(...links, left ? h("button", { onclick }, `${count(left)} more…`) : "");
      return links;
    };
    addFrom(0);
    return list;
  }

  #link(id) {
    const item = this.run.itemOf.get(id);
    if (item === undefined) return h("button", { disabled: "" }, `${id}, not on this page`);
    const onclick = () => {
      this.selection.goTo(item);
      $("explanation").focus({ preventScroll: true }); // This button is about to be replaced.
    };
    const name = this.run.nameOf(item);
    return h("button", { onclick }, this.run.isTask(item) ? `${name} ${id}` : name);
  }
}

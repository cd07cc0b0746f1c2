// The panel that explains the chosen item, and the links to others.

const LINKS_AT_ONCE = 24;
const FAILURES_AT_ONCE = 5;
const HELD_BY = {
  worker: "Its worker was busy with",
  memory: "Memory came from",
  turn: "Its turn came after",
};

class Explanation {
  constructor({ run, selection }) {
    Object.assign(this, { run, selection });
    selection.addEventListener("details", () => this.#show());
    this.#show();

    this.#showFailures();
    $("chosen").addEventListener("click", () => $("explanation").focus());
    onKeys($("explanation"), { Escape: () => $("lanes").focus() });
  }

  /** In the banner: each task that raised, with the first line of its error. */
  #showFailures() {
    const { failures, id } = this.run;
    const entry = ([item, error]) =>
      h("li", { tabindex: -1 }, this.#link(id[item], true), " ", error);
    $("failures").hidden = !failures.length;
    appendSome($("failures"), failures, entry, FAILURES_AT_ONCE);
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
      this.#links("Depends on", details.before, details.heldBy.dependency),
      ...Object.entries(HELD_BY).map(([why, title]) =>
        this.#links(title, [details.heldBy[why] ?? []].flat()),
      ),
      this.#links(run.isTask(item) ? "Needed by" : "Done for", details.after),
      ...sections.map((one) => h("div", {}, h("h3", {}, one[0]), sectionBody(one))),
    );
  }

  /** With nothing chosen, offer the tasks that are most likely to matter. */
  #invite() {
    const { run } = this;
    const ids = (items) => items.filter(run.isTask).map((item) => run.id[item]);
    const withStatus = (word) =>
      [...run.troubled.keys()].filter((x) => run.troubled.get(x) === word);
    const longest = run.critical.toSorted((a, b) => run.seconds(b) - run.seconds(a)).slice(0, 6);
    $("explanation-title").textContent = "Explanation";
    $("explanation-body").replaceChildren(
      h(
        "p",
        { class: "hint" },
        "Choose a task to see what it waited for, and why it ran where it did.",
      ),
      this.#links("Failed", ids(withStatus("failed"))),
      this.#links("Skipped", ids(withStatus("skipped"))),
      this.#links("Longest on the critical path", ids(longest)),
    );
  }

  /** `last` is the one that held the chosen task up. It is never left among the "more". */
  #links(title, ids, last) {
    if (ids.indexOf(last) >= LINKS_AT_ONCE) ids = [last, ...ids.filter((id) => id !== last)];
    if (!ids.length) return "";
    const list = h(
      "div",
      { class: "links", role: "group", "aria-label": title },
      h("h3", {}, title),
    );
    appendSome(list, ids, (id) => this.#link(id, false, id === last), LINKS_AT_ONCE);
    return list;
  }

  #link(id, scrolls, isLast) {
    const item = this.run.itemOf.get(id);
    if (item === undefined) return h("button", { disabled: "" }, `${id}, not on this page`);
    const onclick = () => {
      this.selection.goTo(item);
      $("explanation").focus({ preventScroll: !scrolls }); // This button is about to be replaced.
    };
    const name = this.run.nameOf(item);
    const text = this.run.isTask(item) ? `${name} ${id}` : name;
    return h("button", { onclick }, isLast ? h("strong", {}, `${text}, which held it up`) : text);
  }
}

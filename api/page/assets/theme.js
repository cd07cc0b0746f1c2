// Light and dark. The style sheet holds every colour, and the canvases read them from it.

const SERIES = 7;
/** The index of the grey that all categories after the first `SERIES` share. */
const OTHER = SERIES;

class Theme extends EventTarget {
  constructor() {
    super();
    const system = matchMedia("(prefers-color-scheme: dark)");
    system.addEventListener("change", () => this.#set(system.matches));
    $("theme").addEventListener("click", () => this.#set(!this.isDark));
    this.#set(system.matches);
  }

  #set(isDark) {
    this.isDark = isDark;
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    $("theme").setAttribute("aria-pressed", isDark);
    const style = getComputedStyle(document.documentElement);
    const read = (name) => style.getPropertyValue(`--${name}`).trim();
    for (const name of ["ink", "muted", "rule", "card", "band", "danger"]) this[name] = read(name);
    this.series = Array.from({ length: SERIES + 1 }, (_, i) => read(`series-${i}`));
    this.devices = Array.from({ length: SERIES }, (_, i) => read(`device-${i}`));
    [this.onSeries, this.onDevice] = [read("on-series"), read("on-device")];
    this.font = `11px ${style.fontFamily}`;
    this.symbols = read("symbols");
    this.dispatchEvent(new Event("change"));
  }
}

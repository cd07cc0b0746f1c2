// Light and dark. The style sheet holds every colour, and the canvases read them from it.

const SERIES = 7;
/** The indices of the colour that all further categories share, and of the grey for other items. */
const [OTHER, NOT_A_TASK] = [SERIES, SERIES + 1];
const THEME_KEY = "startile-theme";

/** A notebook's frame may use no storage, and then the choice lasts until it is loaded again. */
function storage() {
  try {
    return localStorage;
  } catch {
    return {};
  }
}

class Theme extends EventTarget {
  constructor() {
    super();
    const system = matchMedia("(prefers-color-scheme: dark)");
    system.addEventListener("change", () => this.#set(system.matches));
    $("theme").addEventListener("click", () => {
      this.#set(!this.isDark);
      if (this.isDark === system.matches) delete storage()[THEME_KEY];
      else storage()[THEME_KEY] = document.documentElement.dataset.theme;
    });
    const chosen = storage()[THEME_KEY];
    this.#set(chosen ? chosen === "dark" : system.matches);
  }

  #set(isDark) {
    this.isDark = isDark;
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    $("theme").setAttribute("aria-pressed", isDark);
    const style = getComputedStyle(document.documentElement);
    const read = (name) => style.getPropertyValue(`--${name}`).trim();
    for (const name of ["ink", "muted", "rule", "card", "band", "danger"]) this[name] = read(name);
    this.series = Array.from({ length: SERIES + 2 }, (_, i) => read(`series-${i}`));
    this.devices = Array.from({ length: SERIES }, (_, i) => read(`device-${i}`));
    [this.onSeries, this.onDevice] = [read("on-series"), read("on-device")];
    this.font = `11px ${style.fontFamily}`;
    this.symbols = read("symbols");
    this.dispatchEvent(new Event("change"));
  }
}

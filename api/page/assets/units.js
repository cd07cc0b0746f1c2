// Figures as text.

const TIME_UNITS = [
  [1, "s"],
  [1e-3, "ms"],
  [1e-6, "us"],
  [1e-9, "ns"],
];
const BYTE_UNITS = [
  [2 ** 40, "TiB"],
  [2 ** 30, "GiB"],
  [2 ** 20, "MiB"],
  [2 ** 10, "KiB"],
  [1, "B"],
];
const JOULE_UNITS = [
  [1e3, "kJ"],
  [1, "J"],
  [1e-3, "mJ"],
  [1e-6, "uJ"],
  [1e-9, "nJ"],
];

const unitOf = (value, units) => units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);

function quantity(value, units) {
  if (value === 0) return "0";
  const [size, name] = unitOf(value * 1.0001, units);
  return `${Number((value / size).toPrecision(Math.abs(value) >= 1000 * size ? 4 : 3))} ${name}`;
}

const duration = (seconds) => quantity(seconds, TIME_UNITS);

/** A time, with the digits that tell it from another `step` seconds away. */
function instant(seconds, step) {
  const [size, name] = unitOf(Math.max(Math.abs(seconds), step), TIME_UNITS);
  const digits = Math.ceil(-Math.log10(Math.max(step, 1e-9) / size) - 1e-6);
  return `${(seconds / size).toFixed(Math.max(0, digits))} ${name}`;
}

/** The least of 1, 2 and 5 times a power of ten that is at least `least`. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

const count = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

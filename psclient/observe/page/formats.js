// Numbers as the page writes them.

export const whole = (number) => Math.round(number).toLocaleString("en-US");

export const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

// A value that is not finite arrives as text.
export function figure(number, digits = 3) {
  if (typeof number === "string") return number;
  const size = Math.abs(number);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return number.toExponential(2);
  return size >= 10 ** (digits - 1) ? whole(number) : String(Number(number.toPrecision(digits)));
}

export function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1) * 1.0005) / 3), units.length - 1);
  return `${power ? figure(count / 1000 ** power) : whole(count)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${whole(Math.max(seconds, 0))} s`;
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return hours ? `${whole(hours)} h ${minutes} min` : `${minutes} min`;
}

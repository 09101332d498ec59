// Numbers, times and links as people read them.

const count = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 2 : 0 });
const compact = (number) => number.toLocaleString("en", { notation: "compact" });
const percent = (part) => `${Math.round(100 * part)}%`;
const amount = (resource, value) => (resource === "memory" ? bytes(value) : count(value));
const moment = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${+(value / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([value, unit]) => value >= 1 || unit === "s");
  return parts.slice(first, first + 2).map(([value, unit]) => Math.floor(value) + unit).join(" ");
}

// Every job, actor, group and node has a view at its id.
const link = (id, text = id) => html("a", { href: `#/${id}` }, text);
const state = (word) => span(`state ${word}`, word);
const quiet = (...children) => html("div", { class: "quiet" }, children);

"use strict";
// Names come from users, so they only ever become text nodes and titles, and never markup.

const NODES_SHOWN = 18;
const PLOT_SECONDS = 300;
const WAITING_WORDS = { Infeasible: "cannot fit", Capacity: "no capacity", GroupNotReady: "group not ready" };
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return element;
}

const titled = (element, title) => Object.assign(element, { title });
const named = (tag, name, title = name) => titled(make(tag, "name", name), title);
const row = (...cells) => make("tr", "", ...cells.map((cell) => (cell.tagName === "TD" ? cell : make("td", "", cell))));
const numberCell = (text) => make("td", "number", text);
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 2 : 0 });
const compact = (number) => number.toLocaleString("en", { notation: "compact" });
const shownOf = (shown, all) => (shown < all ? `${count(shown)} of ${count(all)}` : count(all));

function amount(resource, value) {
  if (resource !== "memory" || value < 1024) return count(value);
  const power = Math.min(4, Math.floor(Math.log2(value) / 10));
  return `${+(value / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB`;
}

function length(seconds) {
  if (seconds === null) return "";
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${+(seconds * scale).toPrecision(2)} ${unit}`;
}

function filled(className, side, part) {
  const fill = make("div", "");
  fill.style[side] = `${Math.min(100, 100 * part || 0)}%`;
  return make("div", className, fill);
}

function meter(name, used, total, unmet = 0) {
  const figures = `${amount(name, used)} of ${amount(name, total)}${unmet ? `, ${amount(name, unmet)} more wanted` : ""}`;
  const label = make("div", "", make("span", "", name), make("span", "quiet", figures));
  return make("div", "meter", label, filled("bar", "width", used / total));
}

function drawTotals({ totals, nodes, rates }) {
  const recent = rates.slice(-3);
  const rate = recent.reduce((sum, [, succeeded, failed]) => sum + succeeded + failed, 0) / (recent.length || 1);
  const figures = [
    [Math.round(rate), "tasks a second"],
    [totals.queued, "queued"],
    [totals.inFlight, `in flight on ${count(totals.leases)} leases`],
    [totals.readyGroups, `groups ready, ${count(totals.waitingGroups)} waiting`],
    [nodes.length, "nodes"],
  ];
  const card = ([value, label]) => make("div", "card", make("b", "", count(value)), make("span", "quiet", label));
  $("totals").replaceChildren(...figures.map(card));
  const meters = totals.resources.map(({ name, used, total, unmet }) => meter(name, used, total, unmet));
  $("resources").replaceChildren(...(meters.length ? meters : ["No node has joined. Start one with `billet agent`."]));
}

function drawPlot({ rates }) {
  const { width, height } = $("plot").getBoundingClientRect();
  const [left, top, bottom] = [42, 8, height - 20];
  const peak = Math.max(2, ...rates.flatMap(([, succeeded, failed]) => [succeeded, failed]));
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const ceiling = magnitude * [1, 2, 4, 6, 8, 10].find((step) => step * magnitude >= peak);
  const now = rates.at(-1)?.[0] ?? 0;
  const span = [30, 60, 120].find((seconds) => now - (rates[0]?.[0] ?? now) <= seconds) ?? PLOT_SECONDS;
  const x = (time) => Math.max(left, width - ((now - time) / span) * (width - left));
  const y = (rate) => bottom - (rate / ceiling) * (bottom - top);
  const points = (column) => rates.map((sample) => `${x(sample[0])},${y(sample[column])}`).join(" ");
  const grid = [0, ceiling / 2, ceiling].flatMap((rate) => [
    shape("line", { x1: left, x2: width, y1: y(rate), y2: y(rate) }),
    shape("text", { x: left - 6, y: y(rate) + 4, "text-anchor": "end" }, compact(rate)),
  ]);
  const hasFailures = rates.some(([, , failed]) => failed > 0);
  $("plot").replaceChildren(
    shape("polygon", { class: "area", points: `${x(rates[0]?.[0] ?? now)},${bottom} ${points(1)} ${width},${bottom}` }),
    ...grid,
    shape("polyline", { points: points(1) }),
    shape("polyline", { class: "failures", points: hasFailures ? points(2) : "" }),
    shape("text", { x: left, y: height - 3 }, `${span} s ago`),
    shape("text", { x: width / 2, y: height - 3, "text-anchor": "middle" }, hasFailures ? "failures are red" : ""),
    shape("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"),
  );
}

function drawWaiting({ waiting }) {
  const line = ({ id, name, kind, reason }) =>
    row(named("b", name || id, id), make("span", `state ${kind.toLowerCase()}`, WAITING_WORDS[kind] ?? "undecided"), reason);
  $("waiting-card").hidden = waiting.length === 0;
  $("waiting").replaceChildren(...waiting.map(line));
}

function drawKeys({ keys, totals }) {
  const pipeline = ([node, tasks, window]) =>
    titled(filled("pipeline", "height", tasks / window), `${node}: ${tasks} in flight, window ${window}`);
  const line = (key) =>
    row(
      named("code", key.program),
      named("span", key.group === null ? key.need : `${key.need} in ${key.group}`),
      numberCell(length(key.seconds)),
      ...[key.queued, key.inFlight, key.leases].map((number) => numberCell(count(number))),
      make("div", "pipelines", ...key.pipelines.map(pipeline)),
    );
  $("keys-shown").textContent = shownOf(keys.length, totals.keys);
  $("keys").replaceChildren(...keys.map(line));
}

function drawGroups({ groups, totals }) {
  const chip = ([bundles, need, node]) =>
    make("span", node === null ? "chip unplaced" : "chip", make("b", "", node ?? ""), ` ${bundles} × ${need}`);
  const line = ({ id, name, namespace, state, strategy, bundles, runs }) => {
    const hidden = bundles - runs.reduce((sum, [shown]) => sum + shown, 0);
    return row(
      named("b", name ? [namespace, name].filter(Boolean).join("/") : id, id),
      make("span", `state ${state}`, state),
      make("span", "quiet", strategy),
      make("div", "chips", ...runs.map(chip), hidden ? make("span", "quiet", `and ${count(hidden)} more`) : ""),
    );
  };
  $("groups-shown").textContent = shownOf(groups.length, totals.readyGroups + totals.waitingGroups);
  $("groups").replaceChildren(...groups.map(line));
}

const byName = new Intl.Collator("en", { numeric: true }).compare;
const fullness = ([, , , usage]) => Math.max(0, ...usage.map(([, used, total]) => used / total));

// One square for each node, darker when it is fuller. A canvas stays quick with ten thousand.
function drawMap(nodes) {
  const map = $("map");
  map.hidden = nodes.length <= NODES_SHOWN;
  const [width, style] = [$("nodes").clientWidth, getComputedStyle(map)];
  const side = Math.max(5, Math.min(22, Math.floor(Math.sqrt((width * 200) / nodes.length))));
  const columns = Math.max(1, Math.floor(width / side));
  const height = Math.ceil(nodes.length / columns) * side;
  Object.assign(map, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(map.style, { width: `${width}px`, height: `${height}px` });
  const colour = (name) => style.getPropertyValue(name);
  const colours = { alive: colour("--accent"), draining: colour("--warn"), away: colour("--bad") };
  const pen = map.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  nodes.forEach((node, at) => {
    [pen.fillStyle, pen.globalAlpha] = [colours[node[1]], node[1] === "alive" ? 0.13 + 0.87 * fullness(node) : 1];
    pen.fillRect((at % columns) * side, Math.floor(at / columns) * side, side - 1 - (side > 9), side - 1 - (side > 9));
  });
  const under = ({ offsetX, offsetY }) => nodes[Math.floor(offsetY / side) * columns + Math.floor(offsetX / side)];
  map.onmousemove = (event) => {
    const node = under(event);
    map.title = node ? `${node[0]}: ${node[1]}, ${Math.round(100 * fullness(node))}% full` : "";
  };
  map.onclick = (event) => {
    $("filter").value = under(event)?.[0] ?? "";
    refresh();
  };
}

function drawNodes({ nodes, losses }) {
  const matching = nodes.filter(([name]) => name.includes($("filter").value)).sort(([a], [b]) => byName(a, b));
  drawMap(matching);
  // Nodes that are away or draining get a card first, and then the fullest ones.
  const urgency = (node) => 2 * (node[1] !== "alive") + fullness(node);
  const shown = matching.length > NODES_SHOWN ? [...matching].sort((a, b) => urgency(b) - urgency(a)) : matching;
  const card = ([name, state, leases, usage]) => {
    const note = state === "alive" ? make("span", "quiet", `${leases} leases`) : make("span", `state ${state}`, state);
    return make("div", "node", make("div", "", named("b", name), note), ...usage.map((resource) => meter(...resource)));
  };
  const loss = ([name, reason, time]) =>
    make("div", "", make("b", "", name), ` was lost at ${new Date(1000 * time).toLocaleString()}: ${reason}`);
  $("losses").replaceChildren(...losses.map(loss));
  $("nodes-shown").textContent = shownOf(matching.length, nodes.length);
  $("nodes").replaceChildren(...shown.slice(0, NODES_SHOWN).map(card));
}

function draw(data) {
  $("cluster").textContent = `${data.cluster.version} · ${data.cluster.id} · led by ${data.cluster.leader}`;
  [drawTotals, drawPlot, drawWaiting, drawKeys, drawGroups, drawNodes].forEach((part) => part(data));
}

let timer;
let latest = 0;

async function refresh() {
  clearTimeout(timer);
  const [main, turn, started] = [document.querySelector("main"), ++latest, performance.now()];
  try {
    const response = await fetch(`status.json?${new URLSearchParams({ filter: $("filter").value })}`, {
      headers: { authorization: `Bearer ${sessionStorage.pageKey?.replace(/[^!-~]/g, "") ?? ""}` },
      signal: AbortSignal.timeout(10_000),
    });
    const [text, isRefused] = [await response.text(), response.status === 401];
    if (turn !== latest) return;
    [$("login").hidden, $("filter").hidden, main.hidden] = [!isRefused, isRefused, isRefused];
    $("problem").textContent = isRefused && sessionStorage.pageKey ? "That key is not this cluster's." : "";
    if (isRefused) return;
    if (!response.ok) throw new Error(text);
    draw(JSON.parse(text));
    main.classList.remove("stale");
  } catch (error) {
    if (turn !== latest) return;
    $("problem").textContent = `No answer from the server (${error.message}). Trying again.`;
    main.classList.add("stale");
  }
  // A large cluster is asked less often, and a hidden tab hardly at all.
  timer = setTimeout(refresh, document.hidden ? 30_000 : Math.max(1000, 10 * (performance.now() - started)));
}

// The key comes after a "#", which browsers never send, and is taken out of the address bar.
function start() {
  sessionStorage.pageKey = new URLSearchParams(location.hash.slice(1)).get("key") ?? sessionStorage.pageKey ?? "";
  history.replaceState(null, "", location.pathname);
  refresh();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.pageKey = $("token").value;
  refresh();
};
$("filter").oninput = document.onvisibilitychange = refresh;
window.onhashchange = start;
start();

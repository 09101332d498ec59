// Bars, plots over time, and the map of nodes.

const PLOT = { width: 380, height: 160, left: 42, top: 8, bottom: 140 };

// Each part is a fraction of the whole, with its colour.
function bar(...parts) {
  let x = 0;
  const rectangle = ([part, colour]) => {
    const width = 100 * part || 0;
    x += width;
    return svg("rect", { class: colour, x: `${x - width}%`, width: `${width}%`, height: "100%" });
  };
  return svg("svg", { class: "bar" }, parts.map(rectangle));
}

function meter([name, booked, total, unmet]) {
  const wanted = unmet ? `, ${amount(name, unmet)} more wanted` : "";
  const figures = span("quiet", `${amount(name, booked)} of ${amount(name, total)} booked${wanted}`);
  return html("div", { class: "meter" }, html("div", {}, span("", name), figures), bar([booked / total, "accent"]));
}

function meters(resources, most) {
  const more = resources.length > most && quiet(`and ${count(resources.length - most)} more`);
  return html("div", { class: "meters" }, resources.slice(0, most).map(meter), more);
}

// `colours` has an entry for each of the samples' fields that is drawn.
function plot(title, samples, colours, ceiling, format) {
  const { width, height, left, top, bottom } = PLOT;
  const now = samples.at(-1)?.time ?? 0;
  const seconds = [30, 60, 120].find((most) => now - (samples[0]?.time ?? now) <= most) ?? 300;
  const x = (time) => Math.max(left, width - ((now - time) / seconds) * (width - left));
  const y = (value) => bottom - (value / ceiling) * (bottom - top);
  const series = Object.entries(colours).filter(([name]) => samples.some((sample) => sample[name] > 0));
  const line = ([name, colour]) =>
    svg("polyline", { class: colour, points: samples.map((it) => `${x(it.time)},${y(it[name] ?? 0)}`).join(" ") });
  const level = (value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ];
  const drawing = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    [0, ceiling / 2, ceiling].map(level),
    svg("text", { x: left, y: height - 3 }, `${seconds} s ago`),
    svg("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"),
    series.map(line),
  );
  const legend = span("legend", series.map(([name, colour]) => span(colour, name)));
  return html("section", { class: "card third" }, html("h2", {}, title, legend), drawing);
}

function throughputPlot(samples) {
  const peak = Math.max(2, ...samples.flatMap(({ succeeded, failed }) => [succeeded, failed]));
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const ceiling = magnitude * [1, 2, 4, 6, 8, 10].find((step) => step * magnitude >= peak);
  return plot("Tasks a second", samples, { succeeded: "good", failed: "bad" }, ceiling, compact);
}

const usePlot = (samples) => plot("Booked", samples, { CPU: "accent", GPU: "warn", memory: "faint" }, 1, percent);

// One square for each node, darker when it is fuller. Squares of one shade share a path, which keeps thousands quick.
function nodeMap(nodes) {
  const width = $("main").clientWidth - 34;
  const side = Math.max(5, Math.min(22, Math.floor(Math.sqrt((width * 200) / nodes.length))));
  const columns = Math.max(1, Math.floor(width / side));
  const square = (at) => `M${(at % columns) * side} ${Math.floor(at / columns) * side}h${side - 1}v${side - 1}h${1 - side}z`;
  const shadeOf = ({ state, fullness }) =>
    ({ away: "bad 1", draining: "warn 1" })[state] ?? `accent ${0.15 + 0.17 * Math.ceil(5 * fullness)}`;
  const paths = [...Map.groupBy(nodes.keys(), (at) => shadeOf(nodes[at]))].map(([shade, places]) => {
    const [colour, opacity] = shade.split(" ");
    return svg("path", { class: colour, opacity, d: places.map(square).join("") });
  });
  const height = Math.ceil(nodes.length / columns) * side;
  const map = html("div", {}, svg("svg", { class: "map", height, role: "img", "aria-label": "How full each node is" }, paths));
  const under = ({ currentTarget, clientX, clientY }) => {
    const { x, y } = currentTarget.getBoundingClientRect();
    return nodes[Math.floor((clientY - y) / side) * columns + Math.floor((clientX - x) / side)];
  };
  map.onmousemove = (event) => {
    const node = under(event);
    event.currentTarget.title = node ? `${node.name}: ${node.state}, ${percent(node.fullness)} booked` : "";
  };
  map.onclick = (event) => under(event) && (location.hash = `#/${under(event).id}`);
  return map;
}

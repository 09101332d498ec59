// The views. A route has the `view`, which is empty, the name of a list or an id, and a `search` and a `limit`.

const LISTS = { jobs: "Jobs", tasks: "Running", actors: "Actors", groups: "Groups", nodes: "Nodes", events: "Events" };
const MOST_ROWS = 1000;
const RESOURCES_SHOWN = 6;
const byName = new Intl.Collator("en", { numeric: true }).compare;

function address({ view, search, limit }) {
  const query = new URLSearchParams(Object.entries({ search, limit }).filter(([, value]) => value)).toString();
  return `#/${view}${query && `?${query}`}`;
}

const isList = ({ view }) => Object.hasOwn(LISTS, view);
const isSubject = (route) => route.view !== "" && !isList(route);
const limitOf = (route) => route.limit || (isList(route) ? 100 : 8);

function nodeFrom([id, name, state, leases, resources]) {
  const fullness = Math.max(0, ...resources.map(([, booked, total]) => booked / total));
  return { id, name, state, leases, resources, fullness };
}

// The server sends all nodes that match. The one that was asked for comes first, then those in trouble, then the fullest.
function nodeRows(nodes, route) {
  const rank = (node) => 4 * (node.name.toLowerCase() === route.search.toLowerCase()) + 2 * (node.state !== "alive");
  const order = (a, b) => rank(b) - rank(a) || (nodes.length > limitOf(route) && b.fullness - a.fullness);
  return nodes.toSorted(order).slice(0, limitOf(route));
}

function listCard(kind, data, route) {
  let { items, total, silent = [] } = data[kind];
  let map;
  if (kind === "nodes") {
    const nodes = items.map(nodeFrom).sort((a, b) => byName(a.name, b.name));
    items = nodeRows(nodes, route);
    map = items.length < total && nodeMap(nodes);
  }
  const wider = isSubject(route) || isList(route)
    ? { ...route, limit: Math.min(MOST_ROWS, 10 * limitOf(route)) }
    : { view: kind, search: route.search };
  const more = limitOf(route) < MOST_ROWS ? html("a", { href: address(wider) }, "Show more") : "Search to see others.";
  return html(
    "section",
    { class: "card", id: kind },
    html("h2", {}, kind === "tasks" ? "Running, the oldest first" : LISTS[kind], " ", span("quiet", count(total))),
    map,
    items.length ? table(kind, items, data.samples.at(-1)?.time ?? Date.now() / 1000) : quiet("There are none."),
    items.length < total && html("p", { class: "quiet" }, `These are ${count(items.length)} of ${count(total)}. `, more),
    silent.length > 0 && html("p", { class: "bad" }, `No answer from ${silent.slice(0, 10).join(", ")} `, moreThan(10, silent.length)),
  );
}

const listCards = (data, route, except) =>
  Object.keys(LISTS)
    .filter((kind) => kind !== except && (data[kind]?.total > 0 || data[kind]?.silent?.length > 0))
    .map((kind) => listCard(kind, data, route));

function totalsCards({ totals, samples }) {
  const recent = samples.slice(-3);
  const rate = recent.reduce((sum, { succeeded, failed }) => sum + succeeded + failed, 0) / (recent.length || 1);
  const figures = [
    ["jobs", Math.round(rate), "tasks a second"],
    ["tasks", totals.inFlight, "tasks in flight"],
    ["jobs", totals.queued, "queued on the server"],
    ["actors", totals.actors, "actors"],
    ["groups", totals.readyGroups, `groups ready, ${count(totals.waitingGroups)} waiting`],
    ["nodes", totals.nodes, totals.awayNodes ? `nodes, ${count(totals.awayNodes)} away` : "nodes"],
  ];
  const card = ([view, value, label]) =>
    html("a", { class: "card", href: `#/${view}` }, html("b", {}, count(value)), span("quiet", label));
  return html("section", { id: "totals" }, figures.map(card));
}

function resourcesCard({ totals: { resources } }, most, width) {
  const body = resources.length ? meters(resources, most) : ["No node has joined. Start one with ", html("code", {}, "billet agent"), "."];
  return html("section", { class: `card ${width}`, id: "resources" }, html("h2", {}, "Resources"), body);
}

// Each gives the facts that the subject's own view has beside the columns of its list.
const DETAILS = {
  jobs: (job) => [
    ["Program", html("code", {}, job.program)],
    ["From", [job.user, job.host].filter(Boolean).join("@")],
    ["Retries", job.retried && count(job.retried)],
    ["Peak memory", job.peakMemory && bytes(job.peakMemory)],
    ["More failures", job.failures.length > 1 && job.failures.slice(1).map(failure)],
    ["In a shell", ["job get", "logs", "stack"].map((command) => html("div", {}, html("code", {}, `billet ${command} ${job.id}`)))],
  ],
  actors: ({ id }) => [
    ["In a shell", ["actor get", "logs", "stack"].map((command) => html("div", {}, html("code", {}, `billet ${command} ${id}`)))],
  ],
  groups: () => [],
  nodes: (node) => [["Other resources", node.resources.length > NODE_RESOURCES_SHOWN && meters(node.resources.slice(NODE_RESOURCES_SHOWN), Infinity)]],
};

function subjectCard(kind, data, id) {
  const first = data[kind].items[0];
  const subject = first && kind === "nodes" ? nodeFrom(first) : first;
  if (!subject) return html("section", { class: "card", id: "subject" }, html("h2", {}, id), "It is gone, or has never been here.");
  const now = data.samples.at(-1)?.time ?? Date.now() / 1000;
  const columns = COLUMNS[kind].slice(1).map(([label, make]) => [label, make(subject, now)]);
  const facts = [["Id", html("code", {}, id)], ["Namespace", subject.namespace], ...columns, ...DETAILS[kind](subject)];
  const pairs = facts.map(([label, value]) => [html("dt", {}, label), html("dd", {}, value || "")]);
  const list = html("dl", {}, pairs.filter(([, value]) => value.textContent));
  return html("section", { class: "card", id: "subject" }, html("h2", {}, subject.name || id), list);
}

function cardsOf(route, data) {
  if (isSubject(route)) {
    const kind = `${route.view.split("-")[0]}s`;
    return [subjectCard(kind, data, route.view), ...listCards(data, route, kind)];
  }
  if (route.view === "nodes" && !route.search) return [resourcesCard(data, Infinity, ""), listCard("nodes", data, route)];
  if (isList(route)) return [listCard(route.view, data, route)];
  const lists = listCards(data, route);
  if (route.search) return lists.length ? lists : [html("section", { class: "card" }, "Nothing matches.")];
  const charts = [throughputPlot(data.samples), usePlot(data.samples), resourcesCard(data, RESOURCES_SHOWN, "third")];
  return [totalsCards(data), ...charts, ...lists];
}

// The columns of each list. A column has a heading, a function that makes its cell, and whether it is text that wraps.

const WRAPS = true;
const NODE_RESOURCES_SHOWN = 4;

const title = ({ id, name }) => html("a", { class: "name", href: `#/${id}`, title: name || id }, name || id);
const titleAndOwner = (it) => [title(it), quiet([it.namespace, it.user].filter(Boolean).join(" · "))];
const failure = ({ index, node, attempt, what }) =>
  html("div", { class: "bad" }, `task ${index}${node && ` on ${node}, attempt ${attempt}`}: ${what}`);
const moreThan = (shown, all) => all > shown && span("quiet", `and ${count(all - shown)} more`);

function progress({ tasks, succeeded, failed, cancelled, inFlight }) {
  const others = [[failed, "failed"], [cancelled, "cancelled"], [inFlight, "in flight"]].filter(([number]) => number);
  return [
    `${count(succeeded)} of ${count(tasks)}`,
    bar([succeeded / tasks, "good"], [failed / tasks, "bad"], [cancelled / tasks, "faint"], [inFlight / tasks, "accent"]),
    quiet(others.map(([number, word]) => `${count(number)} ${word}`).join(", ")),
  ];
}

function bundles({ runs, bundles: all }) {
  const chip = ([number, need, node]) => span(node ? "chip" : "chip unplaced", node && link(...node), ` ${number} × ${need}`);
  return html("div", { class: "chips" }, runs.map(chip), moreThan(runs.reduce((sum, [number]) => sum + number, 0), all));
}

const memberNodes = ({ nodes, nodeCount }) =>
  html("div", { class: "chips" }, nodes.map((node) => span("chip", link(...node))), moreThan(nodes.length, nodeCount));

// A lost node has no view any more, but its id still leads to its events.
const affected = (event) => html("div", { class: "chips" }, event.affected.map((id) => span("chip", link(id))));

// `now` is the server's time, since the browser's clock may differ.
const COLUMNS = {
  jobs: [
    ["Job", titleAndOwner, WRAPS],
    ["State", (job) => state(job.state)],
    ["Succeeded", progress],
    ["Submitted", (job) => moment(job.submitted)],
    ["Open for", (job, now) => duration((job.finished ?? now) - job.submitted)],
    ["Why it waits, or what failed", (job) => [job.reason, job.failures.slice(0, 1).map(failure)], WRAPS],
  ],
  tasks: [
    ["Of", title, WRAPS],
    ["Age", (task) => duration(task.age)],
    ["Index", (task) => [task.index, task.kind === "actor" ? " (idle)" : task.method && ` · ${task.method}`]],
    ["Node", (task) => link(...task.node), WRAPS],
    ["Process", (task) => task.pid || ""],
    ["Attempt", (task) => task.attempt],
    ["Memory", (task) => (task.memory ? bytes(task.memory) : "")],
  ],
  actors: [
    ["Actor", titleAndOwner, WRAPS],
    ["State", (actor) => state(actor.state)],
    ["Form", (actor) => actor.form],
    ["Restarts", (actor) => actor.restarts],
    ["Nodes", memberNodes, WRAPS],
    ["Why it waits or has ended", (actor) => actor.reason, WRAPS],
  ],
  groups: [
    ["Group", titleAndOwner, WRAPS],
    ["State", (group) => state(group.state)],
    ["Strategy", (group) => group.strategy],
    ["Bundles on their nodes", bundles, WRAPS],
    ["Why it waits", (group) => group.reason, WRAPS],
  ],
  nodes: [
    ["Node", title, WRAPS],
    ["State", (node) => state(node.state)],
    ["Leases", (node) => count(node.leases)],
    ["Resources", (node) => meters(node.resources, NODE_RESOURCES_SHOWN), WRAPS],
  ],
  events: [
    ["Time", (event) => moment(event.time)],
    ["Event", (event) => span("state", event.kind)],
    ["Node", (event) => event.node && link(...event.node), WRAPS],
    ["Details", (event) => [event.message, affected(event)], WRAPS],
  ],
};

function table(kind, items, now) {
  const cell = (item) => ([label, make, wraps]) =>
    html("td", { class: wraps ? "text" : false, "data-label": label }, make(item, now));
  const head = html("thead", {}, html("tr", {}, COLUMNS[kind].map(([label]) => html("th", {}, label))));
  return html("table", {}, head, html("tbody", {}, items.map((item) => html("tr", {}, COLUMNS[kind].map(cell(item))))));
}

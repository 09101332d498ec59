// Follows the address, asks the server, and says how old the answer is.

const STALE_MILLISECONDS = 5000;
let timer;
let request = new AbortController();
let answeredAt;

function currentRoute() {
  const [view, query] = location.hash.replace(/^#\/?/, "").split("?");
  const options = new URLSearchParams(query);
  return { view, search: options.get("search") ?? "", limit: Number(options.get("limit")) || 0 };
}

function queryFor(route) {
  const query = new URLSearchParams(isSubject(route) ? { id: route.view } : { search: route.search });
  query.set("limit", limitOf(route));
  const isGroup = route.view.startsWith("group-");
  if (route.view === "tasks" || (isSubject(route) ? !isGroup : !route.view && !route.search)) query.set("tasks", "");
  return query;
}

function draw(route, data) {
  const { version, id, leader, key } = data.cluster;
  localStorage.pageKey = key;
  const tab = ([view, name]) => html("a", { href: `#/${view}`, "aria-current": view === route.view && "page" }, name);
  updateChildren($("nav"), Object.entries({ "": "Overview", ...LISTS }).map(tab));
  updateChildren($("main"), cardsOf(route, data));
  const shared = `#${new URLSearchParams({ key, then: address(route) })}`;
  updateChildren($("footer"), [span("", `${version} · ${id} · led by ${leader} · `), html("a", { href: shared }, "This view's link, with the key")]);
}

function showAge() {
  const age = performance.now() - answeredAt;
  $("#age").textContent = answeredAt ? `Updated ${age < 2000 ? "just now" : `${duration(age / 1000)} ago`}` : "";
  $("main").classList.toggle("stale", age > STALE_MILLISECONDS);
}

async function refresh(key = localStorage.pageKey ?? "") {
  clearTimeout(timer);
  request.abort();
  const { signal } = (request = new AbortController());
  const [route, started] = [currentRoute(), performance.now()];
  try {
    const response = await fetch(`status.json?${queryFor(route)}`, {
      headers: { authorization: `Bearer ${key.replace(/[^!-~]/g, "")}` },
      signal: AbortSignal.any([signal, AbortSignal.timeout(10_000)]),
    });
    const [text, isRefused] = [await response.text(), response.status === 401];
    $("#login").hidden = !isRefused;
    ["nav", "#search", "main"].forEach((selector) => ($(selector).hidden = isRefused));
    $("#problem").textContent = isRefused && key ? "That key is not this cluster's." : "";
    if (isRefused) return;
    if (response.status === 400) return updateChildren($("main"), [html("section", { class: "card" }, "There is no such view.")]);
    if (!response.ok) throw new Error(text);
    draw(route, JSON.parse(text));
    answeredAt = performance.now();
    showAge();
  } catch (error) {
    if (signal.aborted) return;
    $("#problem").textContent = `No answer from the server (${error.message}). Trying again.`;
  }
  // A large cluster is asked less often, and a hidden tab hardly at all.
  const pause = Math.min(3000, Math.max(1000, 5 * (performance.now() - started)));
  timer = setTimeout(() => refresh(), document.hidden ? 30_000 : pause);
}

// A key comes after the "#", which browsers never send, and is taken out of the address bar.
function followAddress() {
  const options = new URLSearchParams(location.hash.slice(1));
  if (options.has("key")) {
    localStorage.pageKey = options.get("key");
    history.replaceState(null, "", options.get("then")?.startsWith("#/") ? options.get("then") : "#/");
  }
  $("#search").value = currentRoute().search;
  refresh();
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  refresh($("#token").value);
};
$("#search").oninput = () => {
  const route = currentRoute();
  const view = isList(route) && route.view !== "tasks" ? route.view : "";
  history.replaceState(null, "", address({ view, search: $("#search").value }));
  refresh();
};
document.onvisibilitychange = () => refresh();
window.onhashchange = followAddress;
setInterval(showAge, 500);
followAddress();

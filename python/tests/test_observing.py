"""The status page in a real browser, and the metrics in a real Prometheus."""

import json
import os
import shutil
import urllib.parse
import urllib.request

import billet
import pytest
from harness import BILLET, ROOT, hold, holder, new_address, until
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")
        page = browser.new_context(viewport={"width": 1280, "height": 900}).new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        problems = []
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.") or problems.append(request.url))
        yield page
        browser.close()
    assert problems == []


def convert(secret):
    print(secret)
    raise KeyError(secret)


def test_the_page_shows_a_busy_cluster_and_names_stay_text(cluster, page, tmp_path):
    cluster.add_agent(MARKUP, resources="CPU=3,<b>=1")
    with cluster.connect() as executor:
        executor.placement_group([{"CPU": 1}], name=MARKUP, namespace="</script>")
        executor.placement_group([{"CPU": 8}], name="<i>large")
        cluster.run(BILLET, "run", "--detach", "--resources", "GPU=1", "--", "echo", MARKUP)
        executor.options(name="<i>actor").actor(dict)
        assert executor.submit(convert, "hunter2").exception()
        executor.options(name=MARKUP).map(hold, [tmp_path / "gate"])
        holder(tmp_path / "gate")

        page.goto(cluster.run(BILLET, "status", "--page").strip())
        expect(page.locator("#nodes")).to_contain_text(MARKUP)
        expect(page.locator("#groups")).to_contain_text("</script>")
        expect(page.locator("#groups .chip:not(.unplaced)")).to_have_text(f"{MARKUP} 1 × CPU=1")
        expect(page.locator("#groups")).to_contain_text("bundle 0 needs 8 CPUs on one node, and the largest has 3")
        expect(page.locator("#jobs")).to_contain_text(f"echo {MARKUP}")
        expect(page.locator("#jobs")).to_contain_text("attempt 1: raised KeyError")
        expect(page.locator("#actors")).to_contain_text("<i>actor")
        expect(page.locator("#tasks")).to_contain_text("(idle)")
        expect(page.locator("#resources")).to_contain_text("2 of 3 booked")
        expect(page.locator("#age")).to_contain_text("Updated")
        assert page.locator("main img, main i").count() == 0 and "key" not in page.url

        # A running task leads to its job, that to its node, and the address works in another tab.
        page.locator("#tasks a.name", has_text=MARKUP).click()
        expect(page.locator("#subject")).to_contain_text("0 of 1")
        page.locator("#nodes a.name").click()
        expect(page.locator("#groups tbody tr")).to_have_count(1)
        other = page.context.new_page()
        other.goto(page.url)
        expect(other.locator("#subject h2")).to_have_text(MARKUP)
        other.close()

        page.locator("#subject code").select_text()
        age = page.locator("#tasks td[data-label=Age]").first
        expect(age).not_to_have_text(age.inner_text())
        assert page.evaluate("getSelection().toString()").startswith("node-")

        page.set_viewport_size({"width": 375, "height": 700})
        page.click("h1 a")
        expect(page.locator("#totals")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        executor.kill_workers()

    cluster.server.kill()
    expect(page.locator("#problem")).to_contain_text("No answer from the server")
    expect(page.locator("#age")).to_contain_text("ago")
    cluster.start_server()
    expect(page.locator("#problem")).to_be_empty()
    page.click("nav >> text=Jobs")
    expect(page.locator("#jobs")).to_contain_text(f"echo {MARKUP}")


def test_search_finds_an_exact_name_among_many_and_a_cut_list_says_so(cluster, page):
    with cluster.connect() as executor:
        for number in range(290):
            executor.placement_group([{"CPU": 1}], name=f"exp-{number}", namespace="Vision" * (number == 7))
        page.goto(cluster.run(BILLET, "status", "--page").strip())
        page.fill("#search", "EXP-1")
        expect(page.locator("#groups")).to_contain_text("These are 8 of 111")
        expect(page.locator("#groups a.name").first).to_have_text("exp-1")
        page.click("text=Show more")
        expect(page.locator("#groups tbody tr")).to_have_count(100)
        page.fill("#search", "vision")
        expect(page.locator("#groups a.name")).to_have_text(["exp-7"])


class Leaky:
    def __init__(self, secret):
        convert(secret)


def test_the_key_of_the_page_opens_no_secret(cluster):
    cluster.add_agent("a", resources="CPU=2")
    key = cluster.run(BILLET, "status", "--page").strip().partition("#key=")[2]
    items = cluster.write("items", "hunter2\n")
    command = ["sh", "-c", 'echo "$0"; sleep 600']
    cluster.run(BILLET, "run", "--detach", "--env", "KEY=hunter2", "--each-line", items, "--", *command)

    def ask(query):
        request = urllib.request.Request(f"http://{cluster.address}/status.json?tasks&{query}")
        request.add_header("authorization", f"Bearer {key}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()

    with cluster.connect() as executor:
        assert executor.submit(convert, "hunter2").exception()
        assert executor.options(retries=0).submit(os.abort).exception()
        actor = executor.actor(Leaky, "hunter2")
        assert billet.ended(actor).result()
        until(lambda: [task.item for task in executor.tasks()] == ["hunter2"])
        ids = [billet.info(actor).id, *(job.id for job in executor.jobs())]
        text = "".join(ask(query) for query in ["", *(f"id={id}" for id in ids)])
    assert "raised KeyError" in text and "hunter2" not in text and "most recent call" not in text
    refused = cluster.background(BILLET, "ps", env={"BILLET_TOKEN": key})
    assert "token" in refused.communicate()[1] and refused.returncode != 0


def test_the_page_asks_for_a_key_and_takes_the_token(cluster, page):
    assert page.goto(f"http://{cluster.address}/").status == 401
    page.fill("#token", "wrong é")
    page.click("button")
    expect(page.locator("#problem")).to_contain_text("not this cluster's")
    expect(page.locator("main")).to_be_hidden()
    page.fill("#token", cluster.token_file.read_text().strip())
    page.click("button")
    expect(page.locator("#resources")).to_contain_text("No node has joined")


def crash_once():
    if os.environ["BILLET_ATTEMPT"] == "1":
        os._exit(1)


def test_prometheus_scrapes_both_ports_and_works_out_the_demand(cluster):
    probes, address = new_address(), new_address()
    cluster.start_server("--probe-listen", probes)
    cluster.add_agent("a", resources='CPU=2,odd"na\\me=1,' + ",".join(f"r{number}=1" for number in range(100)))
    jobs = [
        {"job_name": "probes", "static_configs": [{"targets": [probes]}]},
        {
            "job_name": "main",
            "static_configs": [{"targets": [cluster.address]}],
            "authorization": {"credentials_file": str(cluster.token_file)},
        },
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/prometheus/rules.yaml")],
        "scrape_configs": jobs,
    }
    cluster.write("prometheus.yml", json.dumps(config))
    files = ["--config.file=prometheus.yml", "--storage.tsdb.path=series"]
    cluster.spawn("prometheus", f"--web.listen-address={address}", "--log.level=error", *files)

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]
        except OSError:
            return None

    with cluster.connect() as executor:
        assert list(executor.map(abs, range(99))) and executor.submit(crash_once).result() is None
        assert executor.submit(divmod, 1, 0).exception()
        executor.placement_group([{"CPU": 1}])
        executor.placement_group([{"CPU": 4}] * 2)
        executor.options(resources={"CPU": 3}).submit(abs, 1)
        expected = {
            "sum(up)": 2,
            "billet_cpu_demand": 1 + 8 + 3,
            'min(billet_tasks_finished_total{outcome="succeeded"})': 100,
            'min(billet_tasks_finished_total{outcome="failed"})': 1,
            "min(billet_tasks_retried_total)": 1,
            'min(billet_tasks{state="queued"})': 1,
            'min(billet_placement_groups{state="pending"})': 1,
            'count(billet_resources_offered{job="main"})': 32,
            'min(billet_resources_offered{resource="odd\\"na\\\\me"})': 1,
            "min(billet_commit_seconds_count > bool 0) * min(billet_loop_turn_seconds_count > bool 0)": 1,
        }
        for expression, value in expected.items():
            until(lambda expression=expression, value=value: query(expression) == [value])
        executor.shutdown(cancel_futures=True)

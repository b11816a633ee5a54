"""The dashboard and Swagger UI, in headless Chromium. Run it with `.ci/dashboard`.

SANDGATE_TEST_BIN         the executable (default target/debug/sandgate)
SANDGATE_TEST_SCREENSHOTS a folder to save pictures of the pages in
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from gateway import serve

EXECUTABLE = Path(os.environ.get("SANDGATE_TEST_BIN", Path(__file__).parents[2] / "target/debug/sandgate"))
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<script>document.title='ran'</script><img src=x>"
HEIGHTS = "bars => bars.map(bar => bar.getAttribute('height'))"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def gateway():
    with serve(EXECUTABLE) as running:
        yield running


@pytest.fixture
def page(browser, gateway, request):
    """Fails the test if a script throws or the page asks for anything but the gateway."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, base_url=gateway.url, locale="en-GB")
    faults = []
    page.on("pageerror", faults.append)
    page.route(lambda url: not url.startswith(gateway.url), lambda route: (faults.append(route), route.abort()))
    yield page
    if folder := os.environ.get("SANDGATE_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
    assert not faults


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def test_the_empty_page_gives_a_command_that_works(page):
    page.goto("/")
    command = card(page, "No sandboxes yet").locator("pre").inner_text()
    subprocess.run(command, shell=True, check=True, capture_output=True)
    expect(card(page, "Live sandboxes")).to_contain_text("running")


def test_the_overview_shows_everything_and_names_stay_text(page, gateway):
    gateway.api("PUT", "/v1/budgets/sweep", {"limit_usd": 200, "experiment": "=1+1"})
    for experiment in (MARKUP, "=1+1"):
        sandbox = gateway.api("POST", "/v1/sandboxes", {"image": "host", "experiment": experiment})
    gateway.api("POST", f"/v1/sandboxes/{sandbox['id']}/exec", {"command": "sleep 9", "timeout_s": 0.05})

    page.goto("/")
    for period in ("1", "30"):
        page.get_by_label("Period").select_option(period)
        spend = card(page, f"Spend by experiment, per {'hour' if period == '1' else 'day'}")
        expect(spend.locator(".legend")).to_contain_text(MARKUP)
        assert max(float(height) for height in spend.locator("rect").evaluate_all(HEIGHTS)) > 10
    expect(card(page, "Live sandboxes").get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(card(page, "Cost of each experiment").get_by_role("row", name="=1+1")).to_contain_text("$")
    expect(card(page, "Budgets")).to_contain_text("$200.00")
    expect(card(page, "Failures by cause")).to_contain_text("timeout")
    expect(card(page, "Latency").get_by_role("row", name="execute").locator("rect")).to_have_count(3)
    assert page.title() == "sandgate"
    assert page.locator("main img, main script").count() == 0


def test_a_sandbox_is_stopped_from_its_page(page, gateway):
    sandbox = gateway.api("POST", "/v1/sandboxes", {"image": "host", "labels": {"run": MARKUP}})
    page.goto("/")
    page.get_by_role("link", name=sandbox["id"][:12]).click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("main")).to_contain_text("stopped (requested)")
    expect(page.locator("main")).to_contain_text(f"run={MARKUP}")
    assert gateway.api("GET", f"/v1/sandboxes/{sandbox['id']}")["state"] == "stopped"


def test_signing_in(page, gateway):
    make_key = [EXECUTABLE, "keys", "create", "team", "--database-url", gateway.database_url]
    key = subprocess.check_output(make_key, text=True)
    page.goto("/")
    for attempt, outcome in (("sg_wrong", "unknown or revoked"), (key, "No sandboxes yet")):
        page.get_by_label("Key").fill(attempt)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(outcome)).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Key")).to_be_visible()


def test_swagger_starts_a_sandbox_from_its_example(page, gateway):
    page.goto("/docs")
    route = page.locator("#operations-Sandboxes-start")
    route.get_by_role("button", name=re.compile("Start a sandbox")).click()
    route.get_by_role("button", name="Try it out").click()
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text('"running"')
    assert gateway.api("GET", "/v1/sandboxes")["sandboxes"][0]["experiment"] == "demo"

"""The web console in a real Chromium."""

import hashlib
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import amserve
from tests.support.server import Server

CHROMIUM_PATH = shutil.which("chromium")
API_KEY, TENANT_KEY = "console-key", "tenant-key"
MARKUP = "<img src=x onerror=\"document.title='injected'\">"

pytestmark = [
    pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs Debian's chromium"),
    pytest.mark.xdist_group("console"),
]


@pytest.fixture(scope="module")
def console_server(tmp_path_factory):
    digest = hashlib.sha256(TENANT_KEY.encode()).hexdigest()
    path = tmp_path_factory.mktemp("console") / "keys.toml"
    path.write_text(f'[[keys]]\nname = "t"\nsha256 = "{digest}"\nrole = "read"\nscopes = ["acme"]')
    with Server(None, "--api-key", API_KEY, "--keys-file", path) as server:
        yield server


@pytest.fixture
def database(console_server):
    with amserve.connect(console_server.address, api_key=API_KEY) as db:
        for name in db.channels():
            db.drop(name)
        yield db


@pytest.fixture
def page(console_server):
    """A page at the console. It must run without script errors and ask no other origin."""
    # Playwright's event loop runs until this block ends, so it cannot be shared between tests.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, chromium_sandbox=os.geteuid() != 0
        )
        page, errors, urls = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(console_server.http_address)
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
    assert not errors
    assert all(url.startswith(console_server.http_address) for url in urls)


def sign_in(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.get_by_role("button", name="Sign in").click()


def test_key_prompt_empty_state_and_errors(database, page, console_server):
    sign_in(page, "a wrong key")
    expect(page.get_by_role("alert")).to_have_text("The API key is not valid.")
    sign_in(page, API_KEY)
    expect(page.get_by_text("There are no channels yet")).to_be_visible()
    page.goto(f"{console_server.http_address}/#channel=missing")
    expect(page.get_by_role("alert")).to_have_text("there is no channel 'missing'")

    database.create("map", "switchnet", key_dim=2, value_dim=1).train(np.eye(2), [1, 2])
    page.goto(f"{console_server.http_address}/#channel=map")
    expect(page.get_by_role("region", name="Entries")).to_contain_text("No entries.")
    page.get_by_label("Cue", exact=True).fill("1, 0")
    page.get_by_role("button", name="Recall").click()
    expect(page.get_by_role("columnheader", name="Value")).to_be_visible()
    page.route("**/amserve.v1.*/*", lambda route: route.abort())
    page.get_by_role("button", name="Recall").click()
    expect(page.get_by_role("region", name="Try a cue")).to_contain_text("does not answer")


def test_a_tenant_without_entries_sees_an_empty_channel(database, page):
    database.create("cache", "sparse", key_dim=2).store([1, 0], scope="globex")
    sign_in(page, TENANT_KEY)
    page.get_by_role("link", name="cache").click()
    expect(page.get_by_role("region", name="Entries")).to_contain_text("No entries.")
    expect(page.get_by_role("main")).to_contain_text("Size–")


def test_browsing_and_recall_keep_users_text_as_text(database, page):
    keys = np.random.default_rng(0).standard_normal((60, 32))
    channel = database.create(MARKUP, "sparse", key_dim=32)
    channel.store(keys[0], scope="first")
    texts = [f"{MARKUP} {row}" for row in range(60)]
    metadata = [{"row": row, "text": MARKUP} for row in range(60)]
    payloads = [text.encode() for text in texts]
    channel.store(keys, None, texts, payloads, texts, scope=2**70, metadata=metadata)
    channel.recall([keys[0], keys[1], keys[2], -keys[3]], scope=2**70)

    sign_in(page, API_KEY)
    expect(page.get_by_role("row").last).to_contain_text("75.0%")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.get_by_role("img", name="Histogram of best scores")).to_be_visible()
    entries = page.get_by_role("region", name="Entries")
    entries.get_by_role("combobox").select_option(label=f"{2**70} (integer): 60")
    expect(page.locator("circle")).to_have_count(60)
    entries.get_by_role("button", name="Next").click()
    expect(entries.locator("tbody tr")).to_have_count(10)

    entries.get_by_label("Filter").fill('{"row": {"$lt": "x"}}')
    entries.get_by_role("button", name="Apply").click()
    expect(entries.get_by_role("alert")).to_contain_text("needs a number for $lt")
    entries.get_by_label("Filter").fill('{"row": {"$gte": 57}}')
    entries.get_by_role("button", name="Apply").click()
    expect(entries.locator("tbody tr")).to_have_count(3)
    entries.get_by_role("button", name="Try its key").first.click()
    results = page.get_by_role("region", name="Try a cue")
    expect(results.locator("tr.hit")).to_contain_text([f"1.000{MARKUP} 57"])
    expect(results.locator("tr.miss")).to_have_count(2)
    assert page.locator("main img").count() == 0 and page.title() != "injected"

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

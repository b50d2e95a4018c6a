import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync", "--no-proxy-server"]
# A whole Chromium also draws a window of its own for every page.
PROGRAMS = {"chromium": ("chromium-headless-shell", "chromium"), "firefox": ("firefox-esr", "firefox")}
# So that tests do not wait for the next poll.
HURRY = "{ const later = setTimeout; window.setTimeout = (task, ms) => later(task, Math.min(ms, 250)); }"


@pytest.fixture(scope="module")
def launch():
    """Gives a browser by its name, and starts it the first time."""
    started = {}

    def launch(name):
        if not (path := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
            pytest.skip(f"{name} is not installed")
        if name not in started:
            options = {"args": OFFLINE} if name == "chromium" else {"channel": "moz-firefox"}
            started[name] = playwright[name].launch(executable_path=path, **options)
        return started[name]

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield launch
        for browser in started.values():
            browser.close()


@pytest.fixture
def browser_name():
    return "chromium"


@pytest.fixture
def new_page(launch, browser_name):
    """Fails its test if a script throws, breaks the page's policy, or asks another host for anything."""
    pages, faults = [], []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    def new_page():
        pages.append(page := launch(browser_name).new_page(viewport={"width": 1280, "height": 900}))
        page.add_init_script(HURRY)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), refuse)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        return page

    yield new_page
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def page(new_page):
    return new_page()

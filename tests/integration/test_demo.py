"""Tests the page served by `storygen demo` in headless Chromium."""

import re
import shutil
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_BROWSER_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=window.hacked=1>"


def is_port_open(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@pytest.fixture
def demo_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, "-m", "storygen_jax", "demo", f"--port={port}"])
    while server.poll() is None and not is_port_open("127.0.0.1", port):
        time.sleep(0.2)
    yield port
    server.kill()


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_demo_plans_writes_and_ends_on_loopback_and_escapes_html(demo_port, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    hosts = set()

    def abort_non_loopback_request(route):
        hosts.add(host := urlsplit(route.request.url).hostname)
        route.continue_() if host == "127.0.0.1" else route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_BROWSER_FLAGS)
        page = browser.new_page(viewport={"width": 900, "height": 760})
        page.set_default_timeout(180_000)
        page.route("**/*", abort_non_loopback_request)
        page.goto(f"http://127.0.0.1:{demo_port}")

        def get_textbox(label):
            return page.get_by_role("textbox", name=re.compile(f"^{label}")).locator("visible=true")

        def click_button(name):
            page.get_by_role("button", name=name).click()

        click_button("Plan outlines")
        second_outline = page.get_by_role("radio").nth(1)
        second_outline.check()
        expect(get_textbox("Outline")).to_have_value(second_outline.input_value())
        get_textbox("Outline").fill("Tom forgot his lunch on the bus.")
        click_button("Write the story")
        expect(get_textbox("Story")).to_have_value(re.compile("lunch"))
        page.screenshot(path=tmp_path / "write.png")
        get_textbox("Title").fill("Lost keys")
        expect(get_textbox("Outline")).to_have_value("")

        page.get_by_role("tab", name="End a story").click()
        get_textbox("Your keyphrase").fill("garden")
        click_button("End the story")
        expect(get_textbox("Endings")).to_have_value(re.compile("garden"))
        expect(page.locator(".highlighted, .hl")).to_contain_text("garden")
        page.screenshot(path=tmp_path / "end.png")

        get_textbox("Story so far").fill(f"Tom had a garden. {MARKUP} It grew.")
        click_button("End the story")
        expect(page.get_by_text(f"{MARKUP} It grew.")).to_be_visible()
        get_textbox("Your keyphrase").fill("<b>dragon</b>")
        click_button("End the story")
        expect(page.get_by_text(re.compile("< ?b ?>.*does not occur"))).to_be_visible()
        get_textbox("Story so far").fill("word " * 500)
        click_button("End the story")
        expect(page.get_by_text("at most 2,000 characters")).to_be_visible()
        assert page.evaluate("window.hacked") is None
    assert hosts == {"127.0.0.1"} and not is_port_open("127.0.0.2", demo_port)

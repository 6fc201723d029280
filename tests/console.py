"""The console in Chromium, as a person drives it."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from harness import PATIENCE
from people import PASSWORD
from playwright.sync_api import expect, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}

expect.set_options(timeout=PATIENCE * 1000)


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "install Debian's chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Visitor:
    """One browser profile. Script errors, breaches of the content policy and other hosts' requests are `faults`."""

    def __init__(self, browser, base, **options):
        self.base, self.faults = base, []
        self.context = browser.new_context(**{"viewport": DESKTOP, "ignore_https_errors": True} | options)
        self.context.set_default_timeout(PATIENCE * 1000)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._logged)
        self.page.on("request", self._requested)
        self.dialog = self.page.get_by_role("dialog")
        self.screen = self.page.locator(".xterm-rows:visible")

    def _logged(self, message):
        # The browser also logs each refusal by the API, and those are the pages' to show.
        if message.type == "error" and not message.text.startswith(("Failed to load resource", "WebSocket connection")):
            self.faults.append(message.text)

    def _requested(self, request):
        if urlsplit(request.url).netloc != urlsplit(self.base).netloc:
            self.faults.append(f"a request to {request.url}")

    def go(self, route):
        self.page.goto(f"{self.base}/#/{route}")

    def scope(self):
        return self.dialog if self.dialog.count() else self.page

    def click(self, name, within=None):
        """A button or a link, in the dialog if one is open."""
        scope = within or self.scope()
        scope.get_by_role("button", name=name, exact=True).or_(scope.get_by_role("link", name=name, exact=True)).click()

    def fill(self, fields, within=None):
        for label, value in fields.items():
            field = (
                (within or self.page).get_by_label(label, exact=True).and_(self.page.locator("input,textarea,select"))
            )
            if value is True:
                field.check()
            elif field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(label=value)
            else:
                field.fill(value)

    def answer(self, action, fields=None):
        """Fills in the dialog and submits it."""
        expect(self.dialog).to_be_visible()
        self.fill(fields or {}, self.dialog)
        title = self.dialog.get_by_role("heading").inner_text()
        self.click(action, self.dialog)
        expect(self.dialog.get_by_role("heading", name=title, exact=True)).to_have_count(0)

    def sees(self, text):
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def copyable(self, label):
        return self.page.get_by_role("group", name=label, exact=True).locator("code").inner_text()

    def sign_in(self, name, password=PASSWORD):
        self.fill({"Name": name, "Password": password})
        self.click("Sign in")

    def accept(self, link, **fields):
        self.page.goto(link)
        self.fill(fields | {"Password": PASSWORD})
        self.click("Continue")
        self.sees_console()

    def sees_console(self):
        expect(self.page.get_by_role("heading", name="Nodes", exact=True)).to_be_visible()

    def open_terminal(self, node):
        self.go("nodes")
        self.click(f"Terminal on {node}")
        expect(self.screen).to_contain_text(re.compile("[$#]"))

    def type(self, line):
        self.page.locator(".xterm:visible").click()
        self.page.keyboard.type(line + "\n")

    def check_layout(self, name):
        """At both widths, the page has loaded and does not scroll sideways."""
        expect(self.page.locator(".loading")).to_have_count(0)
        for device, size, scheme in [("phone", PHONE, "dark"), ("desktop", DESKTOP, "light")]:
            self.page.set_viewport_size(size)
            self.page.emulate_media(color_scheme=scheme)
            if folder := os.environ.get("LIMPET_SCREENSHOTS"):
                self.page.wait_for_timeout(400)
                self.page.screenshot(path=Path(folder) / f"{device}-{name}.png")
            boxes = self.page.locator("html, main, dialog")
            assert boxes.evaluate_all("boxes => boxes.every((box) => box.scrollWidth <= box.clientWidth)"), (
                name,
                device,
            )


def link_in(text):
    return re.search(r"http\S+#/link/\S+", text)[0]

"""A headless Chromium, driven as a user would with mouse and keys, through the DevTools protocol on a pipe."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import TIMEOUT

NAMES = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--remote-debugging-pipe"]
KEY_CODES = {"End": 35, "Home": 36, "ArrowRight": 39, "ArrowDown": 40}


def find_browser():
    if not any(map(shutil.which, NAMES)):
        subprocess.run([Path(__file__).resolve().parents[2] / "scripts" / "install-packages", NAMES[0]], check=True)
    found = next(filter(None, map(shutil.which, NAMES)), None)
    assert found, f"install one of {NAMES}"
    return found


@contextlib.contextmanager
def open_browser():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # It reads descriptor 3, and writes to 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        command = [*shell, find_browser(), *FLAGS, f"--user-data-dir={profile}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                yield Browser(process)
            finally:
                process.terminate()


class Browser:
    """An error in the page fails the next call. An `element` is a JavaScript expression."""

    def __init__(self, process):
        self.process, self.unread, self.calls, self.session = process, b"", 0, {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "the browser does not answer"
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "the browser has ended"
            self.unread += more
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        complaints = "Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Page.javascriptDialogOpening"
        assert message.get("method") not in complaints and "error" not in message, message
        assert message.get("method") != "Log.entryAdded" or message["params"]["entry"]["level"] != "error", message
        self.events.append(message)
        return message

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.calls:
            pass
        return answer["result"]

    def open(self, page, width=1400):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=Path(page).resolve().as_uri())
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events):
            self.receive()
        self.settle()

    def requests(self):
        """What it has asked for since the page was opened."""
        sent = [event for event in self.events if event.get("method") == "Network.requestWillBeSent"]
        return [event["params"]["request"]["url"] for event in sent]

    def get(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def settle(self):
        self.get("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def point(self, element, across=0.5, down=0.5):
        """Scrolls to the element, and gives a place at those shares of its width and height."""
        self.get(f"{element}.scrollIntoView({{block: 'center'}})")
        self.settle()
        box = self.get(f"{element}.getBoundingClientRect().toJSON()")
        return {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}

    def hover(self, point):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **point)

    def drag(self, start, end, clicks=1):
        self.hover(start)
        self.call("Input.dispatchMouseEvent", type="mousePressed", button="left", clickCount=clicks, **start)
        if end != start:
            self.call("Input.dispatchMouseEvent", type="mouseMoved", button="left", **end)
        self.call("Input.dispatchMouseEvent", type="mouseReleased", button="left", clickCount=clicks, **end)
        self.settle()

    def click(self, element, clicks=1):
        point = self.point(element)
        self.drag(point, point, clicks)

    def press(self, element, *keys):
        self.get(f"{element}.focus()")
        for key in keys:
            for kind in "rawKeyDown", "keyUp":
                self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key])
        self.settle()

    def choose(self, element, text):
        """The option of a <select>."""
        options = self.get(f"[...{element}.options].map(option => option.text)")
        self.press(element, "Home", *["ArrowDown"] * options.index(text))

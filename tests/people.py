"""People, as tests play them: a browser's two-part session, a member with a token, and a terminal's viewer."""

import http.client
import json
from contextlib import suppress

from harness import PATIENCE, trusting
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

PASSWORD = "correct horse battery"


def exchange(url, method="GET", body=None, headers=None, context=None, source=None):
    """One request with exactly these headers, always to loopback. Returns the response, with its body as `content`."""
    scheme, _, authority, *path = url.split("/", 3)
    address = {"host": "127.0.0.1", "port": int(authority.split(":")[1]), "timeout": PATIENCE}
    address["source_address"] = source and (source, 0)
    if scheme == "https:":
        connection = http.client.HTTPSConnection(**address, context=context or trusting())
    else:
        connection = http.client.HTTPConnection(**address)
    headers = {"host": authority} | (headers or {})
    if body is not None and not isinstance(body, bytes):
        body, headers["content-type"] = json.dumps(body).encode(), "application/json"
    connection.request(method, "/" + "".join(path), body, headers)
    response = connection.getresponse()
    response.content = response.read()
    response.json = json.loads(response.content) if response.headers.get_content_subtype() == "json" else None
    connection.close()
    return response


class Person:
    def __init__(self, url, headers=None, source=None):
        self.url, self.headers, self.source = url, headers or {}, source

    def call(self, method, path, body=None, **headers):
        return exchange(self.url + path, method, body, self.headers | headers, source=self.source)

    def ok(self, method, path, body=None):
        response = self.call(method, path, body)
        assert 200 <= response.status < 300, response.content
        return response.json

    def enter(self, route, **body):
        """Calls a route that gives a session, and keeps both halves as the console does."""
        response = self.call("POST", f"/api/auth/{route}", body)
        if response.status == 200:
            cookie = response.headers["set-cookie"].split(";")[0]
            self.headers = {"cookie": cookie, "x-limpet-proof": response.json["proof"]}
        return response

    def sign_in(self, name, password=PASSWORD, **more):
        return self.enter("sign-in", name=name, password=password, **more)

    def socket(self, path, **options):
        tls = {"ssl": trusting()} if self.url.startswith("https") else {}
        url = "ws" + self.url.removeprefix("http") + path
        return connect(url, additional_headers=self.headers, open_timeout=PATIENCE, proxy=None, **tls, **options)

    def watch(self, pane):
        return Viewer(self.socket(f"/api/panes/{pane}/attach?cols=80&rows=24").__enter__())


def add_user(plane, name, *options):
    plane.cli("user", "add", name, "--password-stdin", *options, input=PASSWORD + "\r\n")


def signed_in(plane, name, *options):
    """A new user, in a browser."""
    add_user(plane, name, *options)
    person = Person(plane.url)
    assert person.sign_in(name).status == 200
    return person


def bearer(plane, token):
    return Person(plane.url, {"authorization": f"Bearer {token}"})


def token_of(link):
    return link.strip().rsplit("/", 1)[1]


def new_pane(plane, node="board"):
    status, pane = plane.local("POST", f"/api/nodes/{node}/panes", {})
    assert status == 201, pane
    return pane["id"]


class Viewer:
    def __init__(self, socket):
        self.socket, self.output, self.notices = socket, b"", []
        self.until(lambda: any(notice["type"] == "presence" for notice in self.notices))

    def until(self, condition):
        while not condition():
            message = self.socket.recv(PATIENCE)
            if isinstance(message, bytes):
                self.output += message
            else:
                self.notices.append(json.loads(message))

    def echo(self, word):
        """Shows that keys reach a shell: what it prints differs from what was typed."""
        self.socket.send(f"echo {word}-$((6*7))\n".encode())
        self.sees(f"{word}-42")

    def sees(self, text):
        self.until(lambda: text.encode() in self.output)

    def is_cut(self):
        with suppress(ConnectionClosed):
            self.until(lambda: False)
        return any(notice["type"] in ("error", "exit") for notice in self.notices)

"""Boards' web interfaces: that they work, and that a hostile one gets nowhere in a real browser."""

import hashlib
import json
import os
import shutil
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import PATIENCE, Plane, free_port
from people import PASSWORD, Person, add_user, bearer, exchange, signed_in
from playwright.sync_api import sync_playwright
from websockets.exceptions import ConnectionClosed
from websockets.utils import accept_key


class Pages(BaseHTTPRequestHandler):
    """A board's web server. It echoes a body, adds the headers in `answers`, and shouts back on a WebSocket."""

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        if self.headers["upgrade"]:
            return self.websocket()
        if isinstance(self.server.answers.get(self.path), bytes):
            return self.wfile.write(self.server.answers[self.path])
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        headers = self.server.answers.get(self.path, [])
        self.send_response(302 if any(name == "Location" for name, _ in headers) else 200)
        for name, value in [("Content-Type", "text/html"), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body or f"<h1>{self.server.name}</h1>".encode())

    do_POST = do_GET

    def websocket(self):
        self.protocol_version = "HTTP/1.1"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", accept_key(self.headers["sec-websocket-key"]))
        self.end_headers()
        with suppress(OSError):
            while (head := self.rfile.read(6))[:1] == b"\x81":
                text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([0x81, len(text)]) + text.upper())

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self, name, tls=None):
        super().__init__(("127.0.0.1", 0), Pages)
        self.name, self.seen, self.answers = name, [], {}
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


def web_ports(count=200):
    first = free_port()
    return ["--web-ports", f"{first}-{first + count - 1}"]


def visit(person, node, site, **more):
    """Follows a ticket as a browser would, and returns that browser on the board's page."""
    ticket = person.ok("POST", f"/api/nodes/{node}/web", {"port": site.server_port, **more})
    cookie = exchange(ticket["url"]).headers["set-cookie"].split(";")[0]
    return Person(ticket["origin"], {"cookie": cookie, "referer": ticket["origin"] + "/"})


@pytest.fixture
def plane(tmp_path):
    with Plane(tmp_path / "plane", *web_ports()) as plane:
        yield plane


@pytest.fixture
def site():
    with Site("board") as site:
        yield site


def test_pages_uploads_and_redirects_pass(plane, agent, site):
    page = visit(bearer(plane, plane.token), "board", site)
    assert page.call("GET", "/cgi-bin/luci?a=%20b").content == b"<h1>board</h1>"
    assert site.seen[0][0] == "/cgi-bin/luci?a=%20b" and f"https://{site.seen[0][1]['host']}" == page.url
    firmware = os.urandom(6 << 20)
    assert hashlib.sha256(page.call("POST", "/upload", firmware).content).digest() == hashlib.sha256(firmware).digest()
    for location in [f"http://127.0.0.1:{site.server_port}/next?x=1", page.url.replace("https", "http") + "/next?x=1"]:
        site.answers["/old"] = [("Location", location)]
        assert page.call("GET", "/old").headers["location"] == f"{page.url}/next?x=1"
    assert plane.json("audit", "--action", "web")[0]["detail"] == f"port {site.server_port}"


def test_a_board_that_insists_on_https_is_followed_there(plane, agent, site, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=OpenWrt -out c -keyout k"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "c", tmp_path / "k")
    with Site("secure", context) as secure:
        admin = bearer(plane, plane.token)
        assert visit(admin, "board", secure, tls=True).call("GET", "/").content == b"<h1>secure</h1>"
        site.answers["/"] = [("Location", f"https://127.0.0.1:{secure.server_port}/")]
        page = visit(admin, "board", site)
        assert page.call("GET", "/").headers["location"] == page.url + "/"
        assert page.call("GET", "/").content == b"<h1>secure</h1>"


def test_failures_say_what_is_wrong(plane, agent):
    with Site("gone") as site:
        page = visit(bearer(plane, plane.token), "board", site)
    answer = page.call("GET", "/")
    assert answer.status == 502 and b"refused" in answer.content
    agent.kill()
    plane.wait_for("board", "offline")
    assert b"offline" in page.call("GET", "/").content


def test_malformed_answers_harm_nothing(plane, agent, site):
    page, ok = visit(bearer(plane, plane.token), "board", site), b"HTTP/1.1 200 OK\r\n"
    for answer, status in [
        (b"", 502),
        (b"SSH-2.0-dropbear\r\n", 502),
        (ok + b"X: " + b"x" * 200_000 + b"\r\n\r\n", 502),
        (b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n", 502),
        (ok + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", 200),
        (b"HTTP/1.1 304 OK\r\nContent-Length: 9\r\n\r\n", 304),
        (ok + b"Set-Cookie: \xff=; Expires=x\r\nSet-Cookie: =\r\nLocation: https://\r\n\r\n", 200),
    ]:
        site.answers["/"] = answer
        assert page.call("GET", "/").status == status, answer[:80]
    assert "panicked" not in plane.log()


def test_one_board_cannot_use_up_the_ports(plane, agent):
    statuses = [plane.local("POST", "/api/nodes/board/web", {"port": port})[0] for port in [*range(1, 18), 1]]
    assert statuses == [200] * 16 + [409, 200]


def test_a_ticket_opens_one_origin_once(plane, agent, site):
    plane.add("other")
    admin = bearer(plane, plane.token)
    first, second, other = (
        admin.ok("POST", f"/api/nodes/{node}/web", {"port": site.server_port}) for node in ["board", "board", "other"]
    )
    assert first["origin"] == second["origin"] != other["origin"]
    assert [exchange(first["url"]).status for _ in range(2)] == [200, 401]
    assert exchange(second["url"].replace(second["origin"], other["origin"])).status == 401

    page, other_page = visit(admin, "board", site), visit(admin, "other", site)
    moved = other_page.headers["cookie"].split("=")[0] + "=" + page.headers["cookie"].split("=")[1]
    assert other_page.call("GET", "/", cookie=moved).status == 401
    assert Person(page.url, admin.headers).call("GET", "/api/nodes").status == 401
    # Browsers send no Sec-Fetch-Site over plain HTTP beyond loopback.
    for evidence in [{"referer": ""}, {"referer": page.url + "0/"}, {"origin": other_page.url}]:
        assert page.call("GET", "/", **evidence).status == 403
    assert page.call("GET", "/reboot", **{"sec-fetch-site": "none"}).status == 403
    assert site.seen == []


def test_revoking_the_grant_ends_the_visit_and_its_websocket(plane, agent, site):
    ann = signed_in(plane, "ann")
    grant = plane.json("user", "grant", "ann", "--node", "board", "--access", "edit")
    page = visit(ann, "board", site)
    with page.socket("/ws", origin=page.url) as socket:
        socket.send("hello")
        assert socket.recv(PATIENCE) == "HELLO"
        plane.cli("user", "revoke", grant["id"])
        with pytest.raises(ConnectionClosed):
            socket.recv(PATIENCE)
    assert page.call("GET", "/").status == 401


def test_a_port_never_passes_to_another_board(tmp_path, site):
    with Plane(tmp_path / "plane", *web_ports(1)) as plane:
        plane.add("board")
        plane.add("other")
        origin = visit(bearer(plane, plane.token), "board", site).url
        plane.kill()
        plane.start()
        plane.wait_for("board")
        assert visit(bearer(plane, plane.token), "board", site).url == origin
        plane.local("DELETE", "/api/nodes/board")
        plane.kill()
        plane.start()
        plane.wait_for("other")
        status, refusal = plane.local("POST", "/api/nodes/other/web")
        assert status == 409 and "--web-ports" in refusal["message"]


SIGN_IN = """async ([name, password]) => {
    const options = {method: "POST", headers: {"content-type": "application/json"}, body: JSON.stringify({name, password})};
    return localStorage.testProof = (await (await fetch("/api/auth/sign-in", options)).json()).proof;
}"""
CALL = """async ([path, body]) => {
    const headers = {"content-type": "application/json", "x-limpet-proof": localStorage.testProof};
    return (await fetch(path, {method: body ? "POST" : "GET", headers, body})).json();
}"""
SHOUT = """url => new Promise(done => {
    const socket = new WebSocket(url.replace("http", "ws"));
    socket.onopen = () => socket.send("hello");
    socket.onmessage = event => done(event.data);
    socket.onclose = () => done("refused");
})"""
# Even with the proof, which it has no way to learn.
ATTACK = """async ({plane, victim, proof, planted}) => {
    for (const scope of ["", "; domain=" + location.hostname.replace(/^.*boards\\./, "")])
        for (const cookie of [planted, "sysauth=planted"]) document.cookie = `${cookie}; path=/api${scope}`;
    const read = [];
    for (const url of [`${plane}/api/keys?proof=${proof}`, `${victim}/api/attack`, `${victim}/cached`])
        for (const referrerPolicy of ["no-referrer", "unsafe-url"])
            for (const [mode, method] of [["cors", "GET"], ["no-cors", "GET"], ["no-cors", "POST"]]) {
                const body = method == "POST" ? new Blob(["{}"], {type: "application/json"}) : null;
                const options = {mode, method, body, referrerPolicy, credentials: "include"};
                await fetch(url, options).then(() => read.push(url), () => {});
            }
    for (const tag of ["img", "script", "iframe"])
        await new Promise(done => document.body.append(
            Object.assign(document.createElement(tag), {src: `${victim}/api/attack`, onload: done, onerror: done})));
    await navigator.serviceWorker.register("/worker.js").then(() => read.push("worker"), () => {});
    return {read, cookies: document.cookie, storage: {...localStorage}, opener: Boolean(opener)};
}"""


@pytest.mark.parametrize("origins", ["by port", "by name"])
def test_a_hostile_page_reaches_neither_the_console_nor_another_board(tmp_path, origins):
    port, by_name = free_port(), origins == "by name"
    console = f"http://plane.limpet.localhost:{port}"
    options = ["--public-url", console, "--public-url", f"http://127.0.0.1:{port}"]
    options += ["--web-domain", "*.Boards.limpet.localhost"] if by_name else web_ports()
    with ExitStack() as stack:
        plane = stack.enter_context(Plane(tmp_path / "plane", *options, tls="off", port=port))
        hostile, victim = stack.enter_context(Site("hostile")), stack.enter_context(Site("victim"))
        for name in ["hostile", "victim"]:
            agent = plane.agent(name)
            agent.cli("enroll", plane.join().replace(f"{console},", ""), "--name", name)
            agent.start()
            plane.wait_for(name)
        add_user(plane, "ann", "--admin")
        eve = signed_in(plane, "eve", "--admin")
        victim.answers["/"] = [("Set-Cookie", "sysauth=victims; Path=/; HttpOnly"), ("Set-Cookie", "theme=victims")]
        victim.answers["/cached"] = [("Cache-Control", "max-age=600"), ("Access-Control-Allow-Origin", "*")]
        hostile.answers["/worker.js"] = [("Content-Type", "text/javascript")]

        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_context()
        browser.set_default_timeout(PATIENCE * 1000)
        home = browser.new_page()
        home.goto(console)
        proof = home.evaluate(SIGN_IN, ["ann", PASSWORD])
        [session] = browser.cookies()
        hostile.answers["/"] = [
            ("Set-Cookie", f"{session['name']}=overwritten; Path=/; Domain=limpet.localhost"),
            ("Set-Cookie", f"{session['name']}=overwritten; Path=/; HttpOnly"),
            ("Clear-Site-Data", '"cookies"'),
        ]

        def open_page(site):
            ticket = home.evaluate(CALL, [f"/api/nodes/{site.name}/web", json.dumps({"port": site.server_port})])
            with browser.expect_page() as opened:
                home.evaluate("url => { open(url) }", ticket["url"])
            opened.value.get_by_role("heading", name=site.name).wait_for()
            return opened.value, ticket["origin"]

        (victims, victim_origin), (attacker, hostile_origin) = open_page(victim), open_page(hostile)
        assert len({console, victim_origin, hostile_origin}) == 3
        assert victims.evaluate(SHOUT, f"{victim_origin}/ws") == "HELLO"
        assert victims.evaluate("fetch('/cached').then(answer => answer.status)") == 200
        assert victims.evaluate("document.cookie") == ("theme=victims" if by_name else "")

        planted = f"{session['name']}={eve.headers['cookie'].split('=')[1]}"
        loot = attacker.evaluate(
            ATTACK, {"plane": console, "victim": victim_origin, "proof": proof, "planted": planted}
        )
        assert loot == {"read": [], "cookies": "", "storage": {}, "opener": False}
        for url in [f"{console}/api/events?proof={proof}", f"{victim_origin}/api/attack"]:
            assert attacker.evaluate(SHOUT, url) == "refused"
        assert attacker.evaluate("fetch('/api/me').then(answer => answer.text())") == "<h1>hostile</h1>"
        attacker.evaluate("url => { location = url }", f"{victim_origin}/api/attack")
        attacker.get_by_text("Only this board's own pages").wait_for()

        assert [path for path, _ in victim.seen if "attack" in path] == []
        received = "".join(str(headers) for _, headers in hostile.seen)
        secrets = [cookie["value"] for cookie in browser.cookies() if cookie["httpOnly"]]
        assert len(secrets) == 3 and [word for word in ["victims", *secrets] if word in received] == []
        assert home.evaluate(CALL, ["/api/me", None])["name"] == "ann"
        assert len(plane.json("key", "list")) == 2
        victims.reload()
        victims.evaluate("fetch('/api/later').then(answer => answer.text())")
        [cookies] = [headers["cookie"] for path, headers in victim.seen if path == "/api/later"]
        assert sorted(cookies.split("; ")) == ["sysauth=victims", "theme=victims"]

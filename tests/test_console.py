"""The console in Chromium, against a real plane and real agents."""

import base64
import hmac
import http.server
import json
import os
import re
import struct
import subprocess
import threading
import time
from functools import partial

import pytest
from board.release import THIS_MACHINE, Publisher, agent_as
from console import PASSWORD, PHONE, Visitor, chromium, link_in
from harness import LIMPET, Owner, Plane, eventually, free_port
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, plane):
    visitors = []

    def visit(base=plane.url, **options):
        visitors.append(Visitor(browser, base, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.context.close()
    assert [fault for visitor in visitors for fault in visitor.faults] == []


@pytest.fixture
def admin(visit, plane):
    admin = visit()
    admin.accept(link_in(plane.cli("user", "link").stdout), Name="ada")
    return admin


@pytest.fixture
def board_site(tmp_path):
    """The port of a board's own web interface."""
    (tmp_path / "www").mkdir()
    (tmp_path / "www/index.html").write_text("<h1>Router status</h1>")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def drop(visitor, target, name, content):
    files = visitor.page.evaluate_handle(
        """([name, content]) => {
            const files = new DataTransfer();
            files.items.add(new File([content], name));
            return files;
        }""",
        [name, content],
    )
    target.dispatch_event("drop", {"dataTransfer": files})


def test_from_first_sign_in_to_a_terminal_a_file_and_the_boards_page(plane, visit, board_site, tmp_path):
    ada = visit()
    ada.go("nodes")
    ada.sees("This plane has no admin yet")
    ada.check_layout("no-admin")
    link = link_in(eventually(lambda: "#/link/" in plane.log() and plane.log()))
    ada.accept(link, Name="ada")
    ada.sees("No nodes yet")
    ada.check_layout("no-nodes")

    ada.click("Add a node")
    ada.fill({"Tags": "north, lte"})
    ada.click("Get the line to paste")
    program, *words = ada.copyable("Enroll line").split()
    assert program == "limpet-agent"
    agent = plane.agent()
    agent.cli(*words, "--name", "harbour")
    agent.start()
    expect(ada.row("harbour")).to_contain_text("online")
    ada.check_layout("joined")
    assert plane.node("harbour")["tags"] == ["lte", "north"]

    ada.click("Terminal")
    expect(ada.screen).to_contain_text(re.compile("[$#]"))
    ada.type(r"printf '\033[38;2;1;2;3m%s\033[m\n' first-$((6*7))")
    expect(ada.screen.get_by_text("first-42")).to_have_css("color", "rgb(1, 2, 3)")

    second = visit(viewport={"width": 900, "height": 600})
    second.page.goto(ada.page.url)
    second.sign_in("ada")
    expect(second.screen).to_contain_text("first-42")
    expect(ada.page.get_by_label("Viewers").get_by_role("listitem")).to_have_count(2)
    second.type("echo second-$((7*8))")
    expect(ada.screen).to_contain_text("second-56")

    def rows(visitor):
        return visitor.screen.locator("> div").count()

    small = eventually(lambda: rows(ada) == rows(second) and rows(ada))
    ada.type("echo rows=$(stty size)")
    expect(second.screen).to_contain_text(f"rows={small} ")
    second.page.wait_for_timeout(5000)  # Until this viewer no longer counts as the one who is typing.
    ada.type(r"stty raw -echo min 0 time 20; printf '\033[5n'; echo answers=$(cat | tr -cd n | wc -c); stty sane")
    expect(second.screen).to_contain_text("answers=1")
    ada.page.keyboard.press("Control+F6")
    ada.page.keyboard.press("Tab")
    expect(ada.page.get_by_role("button", name="Fit my window")).to_be_focused()
    ada.page.keyboard.press("Enter")
    eventually(lambda: rows(second) > small)

    drop(ada, ada.screen, "dropped.conf", "option enabled 1\n")
    ada.answer("Upload", {"Directory": str(tmp_path)})
    ada.sees(f"Uploaded {tmp_path}/dropped.conf")
    assert (tmp_path / "dropped.conf").read_text() == "option enabled 1\n"

    ada.click("Node")
    ada.click("Open another port")
    with ada.context.expect_page() as opened:
        ada.answer("Open", {"Port on the board": str(board_site)})
    expect(opened.value.get_by_role("heading")).to_have_text("Router status")
    assert opened.value.evaluate("location.origin") != plane.url
    assert opened.value.evaluate("[window.opener, localStorage.length, document.cookie]") == [None, 0, ""]
    with ada.context.expect_page() as again:
        ada.click("Web interface")
    expect(again.value.get_by_role("heading")).to_have_text("Router status")

    ada.go("audit")
    expect(ada.row("pane.launch")).to_contain_text("ada")
    second.page.goto(link)
    second.sees("This link does not work")


def test_files_are_browsed_uploaded_and_downloaded(agent, admin, tmp_path):
    folder, content = tmp_path / "a folder & more", os.urandom(3_000_000)
    folder.mkdir()
    admin.click("board")
    admin.click("Files")
    admin.sees("output.log")
    admin.fill({"Directory": str(tmp_path / "missing")})
    admin.page.keyboard.press("Enter")
    expect(admin.page.get_by_role("alert")).to_contain_text("missing")
    admin.fill({"Directory": str(tmp_path)})
    admin.page.keyboard.press("Enter")
    admin.click(folder.name)
    admin.sees("This directory is empty")

    name = "firmware #1+é.bin"
    admin.page.locator("[type=file]").set_input_files({"name": name, "mimeType": "text/html", "buffer": content})
    expect(admin.row(name)).to_contain_text("2.9 MiB")
    assert (folder / name).read_bytes() == content
    with admin.page.expect_download() as download:
        admin.click(name)
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == (name, content)

    drop(admin, admin.row(name), name, "newer")
    admin.sees("already holds")
    assert (folder / name).read_bytes() == content
    admin.answer("Replace")
    expect(admin.row(name)).to_contain_text("5 B")


def test_a_terminal_outlives_the_agent_the_plane_and_a_reload(plane, agent, admin):
    admin.open_terminal("board")
    admin.type("kept=$((6*7)); echo set-$kept")
    expect(admin.screen).to_contain_text("set-42")

    agent.kill()
    admin.sees("Node unreachable")
    admin.check_layout("unreachable")
    admin.type("kept=lost")
    agent.start()
    live = admin.page.locator("[data-link=running]:visible")
    expect(live).to_be_visible()

    plane.stop()
    admin.sees("The connection to the plane is lost")
    plane.start()
    expect(live).to_be_visible()
    expect(admin.page.get_by_text("Reconnecting")).to_have_count(0)
    admin.type("echo still-$kept")
    expect(admin.screen).to_contain_text("still-42")

    first = admin.page.url
    admin.click("New terminal")
    admin.answer("Start", {"Title": "other"})
    expect(admin.screen).not_to_contain_text("still-42")
    admin.page.reload()
    admin.click("board · Login shell")
    expect(admin.screen).to_contain_text("still-42")
    assert admin.page.url == first
    admin.type("exit 3")
    admin.sees("Exited with status 3")
    admin.click("Clear")
    admin.click("End")
    admin.answer("End")
    assert "running" not in [pane["state"] for pane in plane.json("panes")]


def test_a_phone_has_escape_control_and_arrows(plane, agent, admin, visit):
    phone = visit(viewport=PHONE, has_touch=True, is_mobile=True)
    phone.go("nodes")
    phone.sign_in("ada")
    phone.open_terminal("board")
    phone.type("stty raw; echo ready-$((1+1)); head -c 6 | od -An -tx1")
    expect(phone.screen).to_contain_text("ready-2")
    for key in ["Esc", "Up", "Ctrl"]:
        phone.page.get_by_role("button", name=key, exact=True).tap()
    phone.page.keyboard.type("cc")
    expect(phone.screen).to_contain_text("1b 1b 5b 41 03 63")
    phone.click("Menu")
    phone.click("Jobs")
    phone.sees("No jobs yet")


def test_members_and_guests_get_what_is_granted_until_it_is_revoked(plane, admin, visit):
    plane.add("board", "--tag", "north")
    plane.add("secret")
    admin.go("users")
    admin.click("Add a user")
    admin.answer("Add", {"Name": "bo"})
    bo = visit()
    bo.accept(admin.copyable("Link"))
    bo.sees("Ask an admin")
    bo.go("users")
    bo.sees("This page is for admins")
    bo.go("nodes")

    admin.click("Close")
    admin.click("Give access")
    admin.answer("Give access", {"Tag": "north"})
    expect(bo.row("board")).to_be_visible()
    expect(bo.row("secret")).to_have_count(0)
    bo.click("board")
    bo.sees("Hostname")
    expect(bo.page.get_by_role("button", name="Terminal")).to_have_count(0)

    admin.open_terminal("board")
    bo.click("board · Login shell")
    bo.sees("View only")
    bo.type("echo by-$((1+1))-bo")
    admin.click("Share")
    admin.answer("Make a link", {"Access": "Edit: type and change things"})
    guest = visit()
    guest.page.goto(admin.copyable("Link"))
    expect(guest.screen).to_contain_text(re.compile("[$#]"))
    guest.type("echo by-$((1+1))-guest")
    expect(bo.screen).to_contain_text("by-2-guest")
    expect(bo.screen).not_to_contain_text("-bo")
    guest.check_layout("guest")

    admin.go("terminals")
    admin.click("Revoke", admin.card("Shared links"))
    guest.sees("Your access to this terminal has ended")
    guest.click("Try again")
    guest.sees("This link does not work")
    admin.go("users")
    admin.click("Revoke", admin.card("Grants"))
    bo.sees("There is no such terminal")
    admin.click("Edit", admin.row("bo"))
    admin.dialog.get_by_label("Disabled").check()
    admin.answer("Save")
    expect(bo.page.get_by_role("heading", name="Sign in")).to_be_visible()


def totp(secret, steps_ahead):
    digest = hmac.digest(base64.b32decode(secret), struct.pack(">Q", int(time.time()) // 30 + steps_ahead), "sha1")
    return f"{(struct.unpack_from('>I', digest, digest[-1] & 15)[0] & 0x7FFFFFFF) % 1_000_000:06}"


def test_password_second_step_and_tokens(plane, admin):
    admin.click("ada")
    admin.click("New token")
    admin.answer("Create", {"Name": "scraper"})
    token = admin.copyable("Token")
    assert plane.request("GET", "/api/nodes", token=token)[0] == 200
    admin.page.keyboard.press("Escape")
    admin.click("Revoke", admin.row("scraper"))
    admin.answer("Revoke")
    assert plane.request("GET", "/api/nodes", token=token)[0] == 401

    admin.click("Change")
    admin.answer("Save", {"Current password": PASSWORD, "New password": " spaces count here "})
    admin.click("Turn on")
    admin.answer("Continue", {"Current password": " spaces count here "})
    secret = admin.copyable("Secret")
    admin.check_layout("totp")
    admin.answer("Turn on", {"Code": totp(secret, 0)})

    admin.click("Sign out")
    admin.sign_in("ada")
    expect(admin.page.get_by_role("alert")).to_contain_text("Wrong name, password or code")
    admin.check_layout("sign-in")
    admin.sign_in("ada", " spaces count here ")
    code = totp(secret, 1)
    admin.fill({"Code": f"{code[:3]} {code[3:]}"})
    admin.page.keyboard.press("Enter")
    admin.sees("Your account")


def test_bulk_actions_and_jobs_touch_only_the_nodes_shown(plane, admin):
    for name in ["ap-1", "ap-2", "gateway"]:
        plane.add(name, "--approve", status="pending", env={"KIND": name[:2]})
    expect(admin.row("pending")).to_have_count(3)
    admin.page.get_by_label("Select all").check()
    admin.click("Approve")
    expect(admin.row("online")).to_have_count(3)

    admin.click("Run a command")
    admin.answer("Run", {"Command": 'echo "kind $KIND"; [ $KIND = ap ]'})
    expect(admin.card("ok on 2 nodes")).to_contain_text("kind ap")
    expect(admin.card("failed on 1 node")).to_contain_text("gateway")
    admin.check_layout("job")

    admin.go("nodes")
    admin.page.get_by_label("Select all").check()
    admin.page.keyboard.type("/AP-")
    admin.sees("2 selected")
    admin.click("Tag")
    admin.answer("Apply", {"Add": "wifi"})
    assert [node["name"] for node in plane.json("nodes", "--tag", "wifi")] == ["ap-1", "ap-2"]
    admin.click("Tag")
    admin.answer("Apply", {"Add": "no<good"})
    expect(admin.dialog).to_contain_text("2 failed")
    admin.click("Close")
    admin.click("Disable")
    admin.answer("Disable")
    assert [node["status"] for node in plane.json("nodes")] == ["disabled", "disabled", "online"]
    admin.click("Delete")
    admin.answer("Delete")
    admin.sees("No node matches")


def test_a_nodes_settings_programs_and_keys(plane, agent, admin, tmp_path):
    admin.go("programs")
    admin.click("Add a program")
    program = {"Name": "Greeter", "Id": "greeter", "Binary": "sh", "Environment": "WHO=a=b"}
    admin.answer("Save", program | {"Arguments, one a line": "-c\necho hello $WHO from $PWD; cat"})
    expect(admin.row("Greeter")).to_be_visible()

    admin.go(f"nodes/{plane.node('board')['id']}/settings")
    admin.fill({"Name": "renamed", "Heartbeat, in seconds": "60"})
    admin.click("Save", admin.card("General"))
    expect(admin.page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert plane.node("renamed")["heartbeat"] == 60
    admin.fill({"Directories, one a line": "relative"})
    admin.click("Save", admin.card("Allowed directories"))
    expect(admin.card("Allowed directories").get_by_role("alert")).to_contain_text("absolute")
    admin.fill({"Directories, one a line": f" {tmp_path} \n\n"})
    admin.click("Save", admin.card("Allowed directories"))
    eventually(lambda: plane.node("renamed")["allowedDirs"] == [str(tmp_path)])

    admin.click("Turn on", admin.card("Maintenance"))
    admin.sees("On: the node takes no new terminals")
    admin.click("Terminal")
    admin.sees("is in maintenance")
    admin.click("Turn off", admin.card("Maintenance"))
    admin.click("Turn on", admin.card("Debug logging"))
    admin.sees("Debug logging is on")
    admin.click("Restart")
    admin.click("Restart", admin.dialog)
    expect(admin.dialog.get_by_role("alert")).to_contain_text("supervised")
    admin.click("Cancel")

    admin.click("Logs")
    expect(admin.page.get_by_role("log")).to_contain_text(re.compile("connected", re.IGNORECASE))
    admin.click("Overview")
    admin.click("Start a program")
    admin.answer("Start", {"Program": "Greeter"})
    expect(admin.screen).to_contain_text("hello a=b from /")

    admin.click("Node")
    admin.click("Settings", admin.page.get_by_label("Sections"))
    admin.click("Rotate")
    admin.dialog.get_by_label("End the old key at once").check()
    admin.answer("Rotate")
    admin.sees("Offline")
    agent.kill()
    agent.cli(*admin.copyable("Command for the board").split()[1:])
    agent.start()
    plane.wait_for("renamed")

    join = plane.join()
    admin.go("keys")
    admin.click("Show")
    assert admin.copyable("Enroll line") == f"limpet-agent enroll {join}"
    admin.click("Close")
    admin.click("Revoke")
    admin.answer("Revoke")
    plane.agent().cli("enroll", join, status=1)


def test_a_recorded_terminal_plays_back(agent, admin):
    admin.go("recordings")
    admin.click("Turn recording on")
    admin.sees("Recording is on")
    admin.open_terminal("board")
    admin.type("echo recorded-$((6*7)); exit")
    admin.sees("Exited with status 0")
    admin.go("recordings")
    expect(admin.row("board")).not_to_contain_text("running")
    admin.row("board").get_by_role("link").first.click()
    expect(admin.screen).to_contain_text("recorded-42")
    admin.check_layout("player")
    admin.page.get_by_label("Position").press("Home")
    expect(admin.screen).not_to_contain_text("recorded-42")


def test_a_held_node_is_rescued(plane, admin, tmp_path):
    publisher, old = Publisher(tmp_path), tmp_path / "limpet-agent"
    old.write_bytes(agent_as("0.16.0", THIS_MACHINE))
    old.chmod(0o755)
    supervised = {"LIMPET_AGENT_SUPERVISOR": "test"}
    plane.add(HOSTILE, enroll=["--publisher", publisher.key], status="held", program=old, env=supervised)
    admin.click(HOSTILE)
    admin.sees("This board takes only an update")
    admin.click("Update")
    admin.sees("No release is uploaded")

    plane.cli("release", "upload", publisher.release("7.0.1", {THIS_MACHINE: agent_as("7.0.1", THIS_MACHINE)}))
    admin.go("updates")
    expect(admin.row(HOSTILE)).to_contain_text("held")
    admin.check_layout("held")
    admin.click("Rescue")
    admin.answer("Update")
    admin.sees("1 of 1 on this version")
    admin.check_layout("rollout")
    assert plane.wait_for(HOSTILE)["agentVersion"] == "7.0.1"


def test_the_demo_lands_in_the_console_which_watches_ssh(visit, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    homes = {"LIMPET_DATA_DIR": str(tmp_path / "data"), "LIMPET_AGENT_RUN_DIR": str(tmp_path / "run")}
    with Owner(tmp_path / "demo", homes) as demo:
        demo.process = demo.popen([LIMPET, "demo", "--ssh", "--listen", address])
        try:
            eventually(lambda: "ssh connect demo" in demo.log())
            visitor = visit(f"http://{address}")
            visitor.page.goto(link_in(demo.log()))
            expect(visitor.row("demo")).to_contain_text("online")
            visitor.click("SSH")
            visitor.sees("4 of 4 online")
            expect(visitor.card("Services")).to_contain_text("by itself")
            demo.popen([LIMPET, "ssh", "connect", "demo"], stdin=subprocess.PIPE)
            expect(visitor.card("Sessions")).to_contain_text("running")
            visitor.check_layout("ssh-session")
            expect(visitor.page.get_by_role("main").locator("button, input, textarea")).to_have_count(0)
        finally:
            demo.stop()


def test_the_webhook_and_backups_are_set(plane, admin, board_site, tmp_path):
    admin.go("settings")
    admin.click("Set a webhook")
    admin.answer("Save", {"URL": f"http://127.0.0.1:{board_site}/secret-path"})
    expect(admin.card("Alerts")).to_contain_text("127.0.0.1")
    expect(admin.card("Alerts")).not_to_contain_text("secret-path")
    admin.click("Send a test")
    expect(admin.page.get_by_role("alert")).to_contain_text("501")
    admin.click("Turn off")
    admin.sees("Set a webhook")

    admin.fill({"Directory on the plane's host": str(tmp_path), "Hours apart": "1.5"})
    admin.click("Save the schedule")
    admin.sees("Last backup")
    assert plane.local("GET", "/api/backup/schedule")[1]["every"] == 5400
    with admin.page.expect_download() as download:
        admin.click("Download one")
    with Plane(tmp_path / "restored", start=False) as restored:
        restored.cli("restore", download.value.path())
        restored.start()
        assert restored.fingerprint == plane.fingerprint


def test_every_page_fits_a_phone_and_keeps_a_boards_text_as_text(plane, admin):
    agent = plane.add(HOSTILE)
    (agent.folder / HOSTILE).write_text("x")
    admin.go("recordings")
    admin.click("Turn recording on")
    admin.sees("Recording is on")
    admin.open_terminal(HOSTILE)
    admin.type(f"echo '{HOSTILE}'")
    terminal = admin.page.url.split("#/")[1]
    admin.click("Share")
    admin.answer("Make a link")
    admin.click("Close")
    admin.click("Node")
    node = admin.page.url.split("#/")[1]
    admin.click("Run")
    admin.check_layout("new-job")
    admin.answer("Run", {"Command": f"echo '{HOSTILE}'"})
    expect(admin.card("ok on 1 node")).to_be_visible()
    job = admin.page.url.split("#/")[1]
    plane.cli("user", "add", "bo")
    plane.cli("user", "grant", "bo", "--node", HOSTILE, "--access", "view")

    naming = {"terminal": terminal, "hostile-job": job, "node": node}
    naming |= {f"node-{tab}": f"{node}/{tab}" for tab in ["files", "logs", "sharing", "activity", "settings"]}
    naming |= {page: page for page in ["nodes", "terminals", "jobs", "users", "audit", "recordings"]}
    others = {page: page for page in ["add", "keys", "programs", "updates", "ssh", "settings", "account"]}
    for name, route in (naming | others).items():
        admin.go(route)
        admin.sees(HOSTILE if name in naming else "Limpet")
        admin.check_layout(name)
        assert admin.page.locator("img, [role=alert]").all_inner_texts() == [], name


def test_ten_thousand_nodes_cost_one_screen_of_rows(plane, agent, admin):
    """The listing alone is made up, from copies of a real node's."""
    real = plane.request("GET", "/api/nodes")[1][0]
    copies = [real | {"id": f"copy-{n}", "name": f"router-{n}"} for n in range(10_000)]
    admin.page.route("**/api/nodes", lambda route: route.fulfill(body=json.dumps([real, *copies])))
    admin.page.reload()
    expect(admin.page.get_by_role("button", name="all 10,001")).to_be_visible()
    assert admin.page.get_by_role("row").count() < 50

    agent.kill()
    expect(admin.row("board")).to_contain_text("offline")
    admin.page.locator(".fleet").evaluate("list => list.scrollTo(0, list.scrollHeight)")
    expect(admin.row("router-9999")).to_be_in_viewport()
    assert admin.page.get_by_role("row").count() < 50
    admin.fill({"Search": "router-777"})
    admin.click("Name")
    expect(admin.page.get_by_role("row").nth(1)).to_contain_text("router-7779")
    admin.page.get_by_label("Select all").check()
    admin.sees("11 selected")


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:OUTER;
        location /fleet/ {
            proxy_pass http://127.0.0.1:INNER/;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
        }
    }
}
"""


def test_the_console_works_under_a_subpath_of_nginx(visit, tmp_path):
    port = free_port()
    base = f"http://127.0.0.1:{port}/fleet"
    with Plane(tmp_path / "behind", "--public-url", base, tls="off") as plane:
        (plane.folder / "nginx.conf").write_text(NGINX.replace("OUTER", str(port)).replace("INNER", str(plane.port)))
        plane.popen(["/usr/sbin/nginx", "-p", plane.folder, "-c", "nginx.conf", "-e", "stderr"])
        eventually((plane.folder / "nginx.pid").exists)
        plane.add("board")
        ada = visit(base)
        ada.accept(link_in(plane.cli("user", "link").stdout), Name="ada")
        ada.open_terminal("board")
        ada.type("echo under-$((6*7))")
        expect(ada.screen).to_contain_text("under-42")
        assert ada.page.url.startswith(f"{base}/#/terminals/")


def test_the_page_has_a_strict_policy_and_cacheable_assets(plane, visit):
    requests = visit().context.request
    page, again = requests.get(plane.url), requests.get(plane.url)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert policy != again.headers["content-security-policy"]

    script = re.search(r'src="(assets/[^"]+)"', page.text())[1]
    packed = requests.get(f"{plane.url}/{script}")
    assert packed.headers["content-encoding"] == "gzip" and "immutable" in packed.headers["cache-control"]
    assert plane.request("GET", f"/{script}", token=None) == (200, packed.body())
    assert plane.request("GET", "/assets/missing.js", token=None)[0] == 404

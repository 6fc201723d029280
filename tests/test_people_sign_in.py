"""Accounts, and every way of proving who one is."""

import base64
import hmac
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import LIMPET, Owner, Plane, Terminal, eventually, free_port, run
from people import PASSWORD, Person, add_user, bearer, signed_in, token_of
from websockets.exceptions import InvalidStatus


def printed_link(owner):
    return eventually(lambda: re.findall(r"/#/link/(\S+)\n", owner.log()))[-1]


def code(secret, steps_ahead=0):
    counter = (int(time.time()) // 30 + steps_ahead).to_bytes(8)
    mac = hmac.digest(base64.b32decode(secret), counter, "sha1")
    return f"{(int.from_bytes(mac[mac[-1] & 15 :][:4]) & 0x7FFFFFFF) % 10**6:06}"


def turn_totp_on(person):
    secret = person.ok("POST", "/api/me/totp", {"password": PASSWORD})["secret"]
    spent = code(secret)
    person.ok("PUT", "/api/me/totp", {"code": spent})
    return secret, spent


def test_the_first_admin_comes_from_a_link_that_works_once(plane):
    ann, token = Person(plane.url), printed_link(plane)
    assert ann.ok("GET", "/api/auth") == {"needsAdmin": True}
    assert ann.ok("POST", "/api/auth/link", {"token": token}) == {"name": None, "needsPassword": True}
    for name, password in [("ann", "short"), ("<b>", PASSWORD), ("local", PASSWORD), ("", PASSWORD)]:
        assert ann.enter("welcome", token=token, name=name, password=password).status == 400

    def claim(name):
        return Person(plane.url).enter("welcome", token=token, name=name, password=PASSWORD).status

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(claim, [" Ann ", "ann", "ANN"])) == [200, 404, 404]
    assert ann.sign_in("ann").json["user"]["role"] == "admin"
    assert ann.ok("GET", "/api/auth") == {"needsAdmin": False}

    plane.kill()
    plane.start()
    assert ann.ok("GET", "/api/me")["name"] == "ann"
    assert plane.log().count("/#/link/") == 1
    assert "user link NAME" in plane.cli("user", "link", status=1).stderr
    assert "last admin" in plane.cli("user", "delete", "ann", status=1).stderr
    assert "last admin" in plane.cli("user", "role", "ann", "member", status=1).stderr


def test_the_first_admins_link_dies_once_there_is_an_admin(plane):
    token = printed_link(plane)
    add_user(plane, "ann", "--admin")
    assert Person(plane.url).enter("welcome", token=token, name="ann", password="another password").status == 404


def test_the_demos_link_signs_in_with_no_questions(tmp_path):
    port = free_port()
    with Owner(
        tmp_path, {"LIMPET_DATA_DIR": str(tmp_path / "data"), "LIMPET_AGENT_RUN_DIR": str(tmp_path / "run")}
    ) as demo:
        demo.process = demo.popen([LIMPET, "demo", "--listen", f"127.0.0.1:{port}"])
        try:
            visitor, token = Person(f"http://127.0.0.1:{port}"), printed_link(demo)
            assert visitor.sign_in("admin", "").status == 401
            assert visitor.enter("welcome", token=token).status == 200
            assert [node["name"] for node in visitor.ok("GET", "/api/nodes")] == ["demo"]
            assert visitor.enter("welcome", token=token).status == 404
            visitor.ok("POST", "/api/me/password", {"password": PASSWORD})
            assert visitor.sign_in("admin").status == 200
        finally:
            demo.stop()


def test_an_invitation_or_a_reset_sets_the_password(plane):
    stale = token_of(plane.cli("user", "add", "Bob").stdout)
    token, bob = token_of(plane.cli("user", "link", "BOB").stdout), Person(plane.url)
    assert bob.sign_in("bob", "").status == 401
    assert bob.enter("welcome", token=stale, password=PASSWORD).status == 404
    assert bob.enter("welcome", token=token, name="root", password=PASSWORD).json["user"]["name"] == "bob"
    assert "already" in plane.cli("user", "add", "bob", status=1).stderr

    reset = token_of(plane.cli("user", "link", "bob").stdout)
    assert Person(plane.url).enter("welcome", token=reset, password="a new password").status == 200
    assert bob.call("GET", "/api/me").status == 401
    assert bob.sign_in("bob").status == 401


def test_a_session_needs_both_halves_and_the_planes_own_origin(plane):
    ann, other = signed_in(plane, "ann", "--admin"), signed_in(plane, "eve")
    attributes = Person(plane.url).sign_in("ann").headers["set-cookie"].split("; ")
    assert {"HttpOnly", "Secure", "SameSite=Strict"} <= set(attributes)
    cookie, proof = ann.headers["cookie"], ann.headers["x-limpet-proof"]
    planted = f"{cookie.split('=')[0]}={other.headers['cookie'].split('=')[1]}"

    def status(path="/api/me", **headers):
        return Person(plane.url).call("GET", path, **headers).status

    assert status(cookie=cookie) == status(f"/api/me?proof={proof}") == 401
    assert status(f"/api/me?proof={proof}", cookie=planted) == 401
    assert status(f"/api/me?proof={proof}", cookie=f"{planted}; junk=\xff; {cookie}", origin=plane.url) == 200

    for origin in [f"https://127.0.0.1:{plane.port + 1}", "https://example.test", "null"]:
        assert ann.call("POST", "/api/keys", {}, origin=origin).status == 403
        assert ann.call("POST", "/api/auth/sign-in", {"name": "eve", "password": PASSWORD}, origin=origin).status == 403
        with pytest.raises(InvalidStatus, match="403"), ann.socket("/api/events", origin=origin):
            pass
    with ann.socket("/api/events", origin=plane.url):
        pass
    assert plane.json("key", "list") == []

    assert "Max-Age=0" in ann.call("POST", "/api/auth/sign-out").headers["set-cookie"]
    assert ann.call("GET", "/api/me").status == 401


@pytest.mark.parametrize("path", ["/", "/api/nodes", "/api/auth", "/nothing"])
def test_every_answer_has_the_security_headers(plane, path):
    headers = Person(plane.url).call("GET", path).headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")
    assert headers["cross-origin-resource-policy"] == "same-origin"


def test_guessing_is_throttled_even_in_parallel_but_not_for_others(plane):
    add_user(plane, "ann")
    guesser = Person(plane.url, source="127.0.0.2")
    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(lambda n: guesser.sign_in("ann", f"guess {n}").status, range(12)))
    assert sorted(statuses) == [401] * 5 + [429] * 7
    assert re.search(r"try again in \d+ s", guesser.sign_in("ANN").json["message"])
    assert Person(plane.url).sign_in("ann").status == 200
    assert guesser.sign_in("nobody").json["message"] == Person(plane.url).sign_in("ann", "wrong").json["message"]
    assert guesser.sign_in("ann", "x" * 9000).status == 413
    assert [entry["address"] for entry in plane.json("audit", "--action", "user.refused")][1:] == ["127.0.0.2"] * 5


def test_one_time_codes(plane):
    ann, again = signed_in(plane, "ann"), Person(plane.url)
    assert ann.call("POST", "/api/me/totp", {"password": "wrong"}).status == 403
    ann.ok("POST", "/api/me/totp", {"password": PASSWORD})
    for wrong in ["12345", "", "ééé", "-12345"]:
        assert ann.call("PUT", "/api/me/totp", {"code": wrong}).status == 400
    assert again.sign_in("ann").status == 200, "an unconfirmed secret locks nobody out"

    secret, spent = turn_totp_on(ann)
    assert again.sign_in("ann").json["code"] == "TOTP_REQUIRED"
    assert again.sign_in("ann", "wrong").json["code"] == "UNAUTHORIZED"
    assert again.sign_in("ann", code=spent).status == again.sign_in("ann", code=code(secret, 5)).status == 401
    fresh = code(secret, 1)
    assert again.sign_in("ann", code=f"{fresh[:3]} {fresh[3:]}").status == 200

    plane.cli("user", "totp-off", "ann")
    assert again.sign_in("ann").status == 200


def test_a_new_password_ends_the_other_sessions(plane):
    ann, elsewhere = signed_in(plane, "ann"), Person(plane.url)
    elsewhere.sign_in("ann")
    assert ann.call("POST", "/api/me/password", {"current": "wrong", "password": "a new password"}).status == 403
    ann.ok("POST", "/api/me/password", {"current": PASSWORD, "password": "a new password"})
    assert (ann.call("GET", "/api/me").status, elsewhere.call("GET", "/api/me").status) == (200, 401)
    assert (elsewhere.sign_in("ann").status, elsewhere.sign_in("ann", "a new password").status) == (401, 200)


def test_tokens_are_their_users_own_and_end(plane):
    ann, bob = signed_in(plane, "ann"), signed_in(plane, "bob")
    issued = ann.ok("POST", "/api/tokens", {"name": "script", "ttl": 3600})
    script = bearer(plane, issued["token"])
    assert script.ok("GET", "/api/me")["name"] == "ann"
    assert script.ok("POST", "/api/tokens", {"name": "child"})["expiresAt"] == issued["expiresAt"]
    assert script.call("POST", "/api/tokens", {"name": "theirs", "user": "bob"}).status == 403
    assert bob.ok("GET", "/api/tokens") == []
    assert bob.call("DELETE", f"/api/tokens/{issued['id']}").status == 404

    plane.cli("user", "disable", "ann")
    assert [person.call("GET", "/api/me").status for person in (ann, script)] == [401, 401]
    assert ann.sign_in("ann").status == 401
    plane.cli("user", "enable", "ann")
    assert script.call("GET", "/api/me").status == 200
    plane.cli("token", "revoke", issued["id"].upper())
    assert script.call("GET", "/api/me").status == 401

    brief = bearer(plane, plane.cli("token", "create", "brief", "--user", "bob", "--ttl", "1s").stdout.strip())
    eventually(lambda: brief.call("GET", "/api/me").status == 401)

    old = bearer(plane, bob.ok("POST", "/api/tokens", {"name": "old"})["token"])
    plane.cli("user", "delete", "bob")
    add_user(plane, "bob")
    assert [person.call("GET", "/api/me").status for person in (bob, old)] == [401, 401]


def test_no_secret_is_stored_or_logged(plane):
    ann = signed_in(plane, "ann", "--admin")
    Person(plane.url).sign_in(PASSWORD)
    secrets = [PASSWORD, plane.token, token_of(plane.cli("user", "add", "bob").stdout), ann.headers["x-limpet-proof"]]
    listings = json.dumps([plane.json("user", "list"), plane.json("token", "list"), plane.json("audit")])
    plane.stop()
    stored = b"".join(path.read_bytes() for path in plane.data_dir.rglob("*") if path.is_file())
    assert b"$argon2id$v=19$m=19456,t=2,p=1$" in stored
    for secret in secrets:
        assert secret.encode() not in stored and secret not in listings + plane.log()


def test_login_from_a_laptop(plane, tmp_path):
    secret, _ = turn_totp_on(signed_in(plane, "ann"))
    with Owner(tmp_path / "laptop", {"LIMPET_CONFIG_DIR": str(tmp_path / "config")}) as laptop:
        login = [LIMPET, "login", plane.url, "--fingerprint", plane.fingerprint]
        assert "wrong name" in run(login, laptop.env, status=1, input="ann\nwrong\n").stderr
        cancelled = Terminal(laptop, [*login, "--user", "ann"])
        cancelled.expect("Password:")
        cancelled.type("half\x03")
        assert cancelled.exit_status() == 1 and cancelled.is_restored()

        terminal = Terminal(laptop, login)
        for question, answer in [("Name:", "ann"), ("Password:", PASSWORD), ("One-time code:", None)]:
            terminal.expect(question)
            terminal.type((answer or code(secret, 1)) + "\n")
        assert terminal.exit_status() == 0 and "as ann" in terminal.text() and PASSWORD not in terminal.text()
        assert (tmp_path / "config/login.json").stat().st_mode & 0o777 == 0o600
        assert run([LIMPET, "nodes", "--json"], laptop.env).stdout == "[]\n"
        assert "only an admin" in run([LIMPET, "user", "list"], laptop.env, status=1).stderr

        assert len(plane.json("token", "list")) == 1
        run([LIMPET, "logout"], laptop.env)
        assert plane.json("token", "list") == [] and not (tmp_path / "config/login.json").exists()


def test_the_audit_log_keeps_the_newest_entries(tmp_path):
    with Plane(tmp_path / "plane", "--audit-entries", "5") as plane:
        for number in range(8):
            plane.cli("user", "add", f"user{number}")
        assert [entry["id"] for entry in plane.json("audit")] == [8, 7, 6, 5, 4]
        assert [entry["id"] for entry in plane.json("audit", "--before", "7", "--limit", "2")] == [6, 5]
        plane.kill()
        plane.options[-1] = "2"
        plane.start()
        plane.cli("user", "delete", "user0")
        assert [(entry["id"], entry["action"]) for entry in plane.json("audit")] == [
            (9, "user.delete"),
            (8, "user.add"),
        ]

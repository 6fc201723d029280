"""Every route in /api/openapi.json, tried by those who should get nothing from it.

A new route is taken to be closed to all of them. To open one, list it here.
"""

import re

import pytest
from harness import Plane
from people import Person, bearer, new_pane, signed_in, token_of

NODE = "secret-board"
# These ask for a password, a link or a key in the exchange itself, or tell nothing secret.
OPEN = {
    "GET /api/auth",
    "GET /api/downloads/{sha256}",
    "GET /api/ssh/voter",
    "POST /api/auth/link",
    "POST /api/auth/share",
    "POST /api/auth/sign-in",
    "POST /api/auth/token",
    "POST /api/auth/welcome",
}
FOR_BOARDS = {"POST /api/nodes/enroll", "GET /ws/node"}
# Any user's own affairs. What these list must leave out what the user may not see.
OWN = {
    "GET /api/events",
    "GET /api/grants",
    "GET /api/jobs",
    "GET /api/me",
    "GET /api/nodes",
    "GET /api/panes",
    "GET /api/programs",
    "GET /api/shares",
    "GET /api/ssh",
    "GET /api/ssh/member",
    "GET /api/tokens",
    "GET /metrics",
    "POST /api/tokens",
    "POST /api/me/password",
    "POST /api/me/totp",
    "PUT /api/me/totp",
    "DELETE /api/me/totp",
    "POST /api/auth/sign-out",
}
VIEW = {"GET /api/nodes/{node}", "GET /api/nodes/{node}/health", "GET /api/panes/{id}/attach"}
# Where the least body that fits the schema would be refused before the caller is.
BODIES = {
    "POST /api/jobs": {"nodes": [NODE], "argv": ["true"]},
    "POST /api/shares": {"node": NODE},
    "POST /api/nodes/{node}/command": {"type": "ping"},
}
UPGRADE = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "A" * 22 + "=="}


class Api:
    """A plane with one of everything, so that a refusal is never merely for want of the thing."""

    def __init__(self, plane):
        self.plane, self.agent = plane, plane.add(NODE)
        self.document = plane.request("GET", "/api/openapi.json", token=False)[1]
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, methods in self.document["paths"].items()
            for method, operation in methods.items()
        }
        plane.cli("user", "add", "victim")
        plane.cli("recording", "on")
        self.pane = new_pane(plane, NODE)
        self.share = plane.json("share", "--pane", self.pane)
        bearer(plane, plane.token).watch(self.pane).socket.close()
        self.ids = {
            "grants": plane.json("user", "grant", "victim", "--node", NODE)["id"],
            "jobs": plane.local("POST", "/api/jobs", BODIES["POST /api/jobs"])[1]["id"],
            "keys": plane.json("key", "create")["id"],
            "nodes": NODE,
            "panes": self.pane,
            "programs": "shell",
            "recordings": plane.json("recording", "list")[0]["id"],
            "shares": self.share["id"],
            "tokens": plane.json("token", "list")[0]["id"],
            "users": "victim",
        }

    def least(self, schema):
        if "$ref" in schema:
            return self.least(self.document["components"]["schemas"][schema["$ref"].rsplit("/", 1)[1]])
        if "allOf" in schema:
            return {name: value for part in schema["allOf"] for name, value in self.least(part).items()}
        if "oneOf" in schema:
            return self.least(next(option for option in schema["oneOf"] if option.get("type") != "null"))
        if "enum" in schema:
            return schema["enum"][0]
        if schema.get("type", "object") == "object":
            return {name: self.least(schema["properties"][name]) for name in schema.get("required", [])}
        return {"string": "x", "integer": 1, "number": 1, "boolean": True, "array": []}[schema["type"]]

    def attempt(self, person, route):
        operation, (method, path) = self.operations[route], route.split()
        path = re.sub(r"(\w+)/\{\w+\}", lambda match: f"{match[1]}/{self.ids.get(match[1], 'x')}", path)
        needed = [one for one in operation.get("parameters", []) if one["in"] == "query" and one["required"]]
        path += "?" + "&".join(f"{one['name']}={self.least(one['schema'])}" for one in needed)
        schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        body = BODIES.get(route, schema and self.least(schema))
        return person.call(method, path, body, **(UPGRADE if "101" in operation["responses"] else {}))

    def admits(self, person, routes, refusals):
        """The routes that did not refuse, with their answers. A 400 is no refusal: the check was never reached."""
        answers = {route: self.attempt(person, route) for route in sorted(routes)}
        return {route: (got.status, got.content) for route, got in answers.items() if got.status not in refusals}

    @property
    def closed(self):
        return self.operations.keys() - OPEN - FOR_BOARDS


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("routes") / "plane") as plane:
        yield Api(plane)


def test_the_lists_name_real_routes_and_the_document_marks_the_open_ones(api):
    assert (OPEN | FOR_BOARDS | OWN | VIEW | BODIES.keys()) - api.operations.keys() == set()
    assert len({operation["operationId"] for operation in api.operations.values()}) == len(api.operations)
    marked = {route for route, operation in api.operations.items() if operation.get("security") == [{}]}
    assert marked - FOR_BOARDS == OPEN


def test_a_stranger_gets_nothing(api):
    stranger = Person(api.plane.url)
    assert api.admits(stranger, api.closed, [401]) == {}
    assert api.admits(stranger, OPEN | FOR_BOARDS, [400, 401, 404]).keys() == {"GET /api/auth", "GET /api/ssh/voter"}


def test_a_nodes_key_or_a_setup_key_gets_nothing(api):
    for key in [api.agent.config()["nodeKey"], api.plane.json("key", "create")["key"]]:
        assert api.admits(bearer(api.plane, key), api.closed, [401]) == {}


def test_a_member_without_a_grant_learns_nothing(api):
    member = signed_in(api.plane, "member")
    assert api.admits(member, api.closed - OWN, [403, 404]) == {}
    listings = api.admits(member, [route for route in OWN if route.startswith("GET")], [])
    assert {status for status, _ in listings.values()} == {101, 200}
    hidden = [NODE, api.plane.node(NODE)["id"], "victim", api.ids["tokens"], api.ids["jobs"]]
    assert [word for word in hidden if word in str(listings)] == []
    assert NODE not in member.call("GET", f"/api/nodes/{NODE}x").json["message"].replace(f"{NODE}x", "")


def test_a_viewer_can_only_look(api):
    viewer = signed_in(api.plane, "viewer")
    api.plane.cli("user", "grant", "viewer", "--node", NODE, "--access", "view")
    admitted = api.admits(viewer, api.closed - OWN, [403, 404])
    assert {route: status for route, (status, _) in admitted.items()} == {
        route: 101 if route.endswith("attach") else 200 for route in VIEW
    }
    actions = {entry["action"] for entry in api.plane.json("audit", "--user", "viewer")}
    assert actions <= {"user.sign-in", "pane.attach"}


def test_an_editor_is_no_admin(api):
    editor = signed_in(api.plane, "editor")
    api.plane.cli("user", "grant", "editor", "--node", NODE, "--access", "edit")
    on_a_board = ("/api/nodes/{node}/", "/api/panes", "/api/jobs")
    for_admins = {route for route in api.closed - OWN - VIEW if not route.split()[1].startswith(on_a_board)}
    verbs = ["approve", "disable", "enable", "rotate-key", "command", "urls"]
    for_admins |= {f"POST /api/nodes/{{node}}/{verb}" for verb in verbs}
    assert api.admits(editor, for_admins - {"POST /api/shares"}, [403, 404]) == {}


def test_a_guest_gets_one_terminal(api):
    guest = Person(api.plane.url)
    assert guest.enter("share", token=token_of(api.share["url"])).status == 200
    assert api.admits(guest, api.closed, [403]) == {"GET /api/panes/{id}/attach": (101, b"")}
    assert guest.call("GET", f"/api/panes/{new_pane(api.plane, NODE)}/attach", **UPGRADE).status == 404

"""`limpet release` and `limpet update`, with real agents on this machine."""

import shutil
import subprocess

import pytest
from board import dist_agent
from board.release import CURRENT, MIPSEL, THIS_MACHINE, Publisher, agent_as, impostor
from board.site import update
from harness import eventually, run


def dist(folder, version, *triples):
    for triple in triples:
        (folder / triple).mkdir(parents=True, exist_ok=True)
        (folder / triple / "limpet-agent").write_bytes(agent_as(version, triple))
    return folder


@pytest.fixture
def fleet(plane, tmp_path):
    """Adds a supervised node that trusts the key from `limpet release keygen`."""
    key = plane.cli("release", "keygen").stdout.strip()

    def add(name, *key_options, version=CURRENT, pinned=True, status="online"):
        program = dist(tmp_path / name, version, THIS_MACHINE) / THIS_MACHINE / "limpet-agent"
        program.chmod(0o755)
        enroll, env = ["--publisher", key] * pinned, {"LIMPET_AGENT_SUPERVISOR": "test"}
        return plane.add(name, *key_options, enroll=enroll, status=status, program=program, env=env)

    return add


def publish(plane, folder, version):
    plane.cli("release", "sign", dist(folder, version, THIS_MACHINE))
    plane.cli("release", "upload", folder)


def versions(plane):
    return {node["name"]: node["agentVersion"] for node in plane.json("nodes")}


def test_keys_and_signatures_are_minisigns_both_ways(plane, tmp_path):
    ours, folder = tmp_path / "ours.key", dist(tmp_path / "dist", "7.0.1", THIS_MACHINE, MIPSEL)
    public = plane.cli("release", "keygen", "--key", ours).stdout.strip()
    assert ours.stat().st_mode & 0o777 == 0o600
    files = ["-m", folder / "release-manifest.json", "-x", folder / "release-manifest.json.sig"]
    theirs = Publisher(tmp_path)
    for secret, key in [(theirs.secret_file, theirs.key), (ours, public)]:
        plane.cli("release", "sign", folder, "--key", secret, "--commit", "abc")
        subprocess.run(["minisign", "-V", "-H", "-P", key, *files], check=True)

    plane.cli("release", "manifest", folder)
    assert "run `limpet release sign` again" in plane.cli("release", "upload", folder, status=1).stderr
    subprocess.run(["minisign", "-S", "-s", ours, *files], check=True)
    plane.cli("release", "upload", folder)
    (release,) = plane.json("release", "list")
    assert (release["version"], release["targets"], release["publisher"]) == ("7.0.1", [MIPSEL, THIS_MACHINE], public)

    plane.cli("release", "delete", "v7.0.1")
    assert (plane.json("release", "list"), list((plane.data_dir / "releases").iterdir())) == ([], [])


def test_a_mistake_in_publishing_is_named(plane, tmp_path):
    def complaint(*words):
        return plane.cli(*words, status=1).stderr

    folder = dist(tmp_path / "dist", "7.0.1", THIS_MACHINE)
    assert "limpet release keygen" in complaint("release", "sign", folder)
    plane.cli("release", "keygen")
    assert "boards may trust it" in complaint("release", "keygen")
    assert "limpet release upload" in complaint("update", "--all")
    assert "limpet release sign" in complaint("release", "upload", folder)
    assert "make dist" in complaint("release", "sign", tmp_path / "nowhere")

    dist(folder, "7.0.2", MIPSEL)
    assert "but another is" in complaint("release", "sign", folder)
    shutil.copy(dist_agent("mips-unknown-linux-musl"), folder / MIPSEL)
    assert "was built for mips-unknown-linux-musl" in complaint("release", "sign", folder)
    shutil.rmtree(folder / MIPSEL)
    plane.cli("release", "sign", folder)
    dist(folder, "7.0.3", THIS_MACHINE)
    assert "not the one in the manifest" in complaint("release", "upload", folder)
    assert plane.json("release", "list") == []


def test_strangers_can_fetch_by_digest_and_nothing_more(plane):
    for method, path in [
        ("PUT", f"/api/downloads/{'0' * 64}"),
        ("POST", "/api/releases"),
        ("DELETE", "/api/releases/1.0.0"),
        ("GET", "/api/updates"),
        ("POST", "/api/updates/rollout"),
        ("DELETE", "/api/updates/rollout"),
    ]:
        assert plane.request(method, path, token=None)[0] == 401
    (plane.data_dir / "releases").mkdir()
    assert plane.request("GET", "/api/downloads/..%2Fkeys.json", token=None)[0] == 404


def test_plain_http_on_the_tls_port_reaches_downloads_alone(plane):
    def get(path):
        url = f"http://127.0.0.1:{plane.port}{path}"
        return run(["curl", "-sS", "-H", f"Authorization: Bearer {plane.token}", url], plane.env).stdout

    assert "no such file" in get(f"/api/downloads/{'0' * 64}")
    for path in ["/", "/api/nodes", "/ws/node"]:
        assert "this port speaks TLS" in get(path)


def test_a_rollout_goes_to_a_canary_first_and_skips_the_offline(plane, fleet, tmp_path):
    for name in "abcd":
        offline = fleet(name, "--tag", "site")
    fleet("untagged")
    offline.kill()
    plane.wait_for("d", "offline")
    publish(plane, tmp_path / "dist", "7.0.1")

    plane.local("POST", "/api/updates/rollout", {"tag": "Site"})
    assert "a rollout is running" in plane.cli("update", "--all", status=1).stderr
    seen = []

    def ended():
        rollout = plane.local("GET", "/api/updates/rollout")[1]
        seen.append([node["state"] for node in rollout["nodes"]])
        return rollout["state"] == "done"

    eventually(ended)
    assert all(states[1:] == ["waiting"] * 3 for states in seen if states[0] != "updated")
    assert ["updated", "updating", "updating", "skipped"] in seen
    assert versions(plane) == {"a": "7.0.1", "b": "7.0.1", "c": "7.0.1", "d": CURRENT, "untagged": CURRENT}
    assert [node["name"] for node in plane.local("GET", "/api/updates")[1]["nodes"]] == ["d", "untagged"]
    assert "1 of 4 nodes did not reach 7.0.1" in plane.cli("update", "--watch", status=1).stderr
    assert plane.cli("update", "a", "A").stdout == "a  current  already runs 7.0.1\n"


def test_a_failed_canary_stops_the_rollout(plane, fleet, tmp_path):
    publisher = Publisher(tmp_path)
    for name in "abc":
        fleet(name, pinned=False).cli("update", "pin", publisher.key)
    plane.cli("release", "upload", publisher.release("7.0.1", {THIS_MACHINE: impostor("7.0.1", "exit 9")}))
    reason = "the new version exited 3 times, last with status 9"
    stopped = [(name, "skipped", "the rollout was stopped") for name in "bc"]
    assert update(plane, "--all", status=1) == [("a", "failed", f"back on {CURRENT}: {reason}"), *stopped]
    overview = plane.local("GET", "/api/updates")[1]
    assert [node["lastUpdate"] and node["lastUpdate"]["reason"] for node in overview["nodes"]] == [reason, None, None]
    assert overview["rollout"]["state"] == "stopped"


def test_stop_lets_the_canary_finish(plane, fleet, tmp_path):
    fleet("a"), fleet("b")
    publish(plane, tmp_path / "dist", "7.0.1")
    plane.local("POST", "/api/updates/rollout", {"all": True})
    plane.cli("update", "--stop")
    assert [state for _, state, _ in update(plane, "--watch", status=1)] == ["updated", "skipped"]


def test_a_held_node_is_rescued(plane, fleet, tmp_path):
    fleet("old", version="0.16.0", status="held")
    publish(plane, tmp_path / "dist", CURRENT)
    (held,) = plane.local("GET", "/api/updates")[1]["nodes"]
    assert (held["status"], held["version"], held["outdated"]) == ("held", "0.16.0", True)
    assert update(plane, "old") == [("old", "updated", None)]
    assert plane.cli("exec", "old", "--", "echo", "back").stdout == "back\n"

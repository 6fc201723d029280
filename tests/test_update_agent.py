"""The frozen `update` command and the `service` command, between the agent and an independent protocol 14 plane."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import peer.plane
import pytest
from board.debian import ROOT
from board.release import CURRENT, THIS_MACHINE, Publisher, impostor, restamped, sha256
from peer import Plane

AGENT = ROOT / "target/debug/limpet-agent"
NEXT = "7.0.1"


class Site:
    """An installed agent, its plane, and its publisher."""

    def __init__(self, folder, plane, downloads):
        self.plane, self.downloads, self.publisher = plane, downloads, Publisher(folder)
        self.binary, self.log = folder / "limpet-agent", folder / "log"
        self.original = AGENT.read_bytes()
        subprocess.run(["cp", AGENT, self.binary], check=True)
        self.env = {"LIMPET_AGENT_HOME": folder / "home", "LIMPET_AGENT_RUN_DIR": folder / "run", "PATH": os.defpath}
        self.process = None
        self.cli("enroll", "--server", plane.url, "--key", plane.setup_key)

    def cli(self, *arguments):
        return subprocess.run([self.binary, *arguments], env=self.env, check=True, stdout=subprocess.PIPE).stdout

    def start(self, pin=True, supervised=True, **env):
        if pin:
            self.cli("update", "pin", self.publisher.public_file)
        env |= {"LIMPET_AGENT_SUPERVISOR": "test"} if supervised else {}
        with self.log.open("a") as log:
            self.process = subprocess.Popen([self.binary, "run"], env=self.env | env, stderr=log)
        return self.plane.accept()

    def offer(self, content=None, version=NEXT, target=THIS_MACHINE):
        content = content or restamped(self.original, version)
        self.downloads[sha256(content)] = content
        return self.publisher.offer(version, target, content)

    def last_update(self):
        return json.loads(self.cli("update", "--json"))["last"]

    def assert_rolled_back(self, reason):
        assert self.plane.accept().ready["agentVersion"] == CURRENT
        assert self.binary.read_bytes() == self.original
        assert self.last_update() == {"from": CURRENT, "to": NEXT, "outcome": "failed", "reason": reason}


@pytest.fixture
def site(tmp_path, monkeypatch):
    downloads, upgrade = {}, peer.plane._Handler.do_GET

    def get(handler):
        prefix, _, digest = handler.path.rpartition("/")
        if prefix != "/x/api/downloads":
            return upgrade(handler)
        assert "Authorization" not in handler.headers
        return handler._answer(200 if digest in downloads else 404, downloads.get(digest, b""))

    monkeypatch.setattr(peer.plane._Handler, "do_GET", get)
    with Plane(prefix="/x") as plane:
        site = Site(tmp_path, plane, downloads)
        yield site
        if site.process:
            site.process.terminate()
            site.process.wait()
            print(site.log.read_text())


def test_an_update_commits_at_the_first_command_and_keeps_the_services_pid(site):
    site.start().call("update", **site.offer())
    trial = site.plane.accept()
    assert trial.ready["agentVersion"] == NEXT
    assert trial.ready["runtime"]["binaryPath"] == str(site.binary)
    assert trial.refusal("update", **site.offer(version="7.0.2")) == "an update is under way"
    time.sleep(3)
    assert site.binary.read_bytes() == site.original, "neither an open link nor `update` is acceptance"

    trial.call("ping")
    ready = site.plane.accept().ready
    assert (ready["agentVersion"], ready["runtime"]["service"]["pid"]) == (NEXT, site.process.pid)
    assert site.cli("version") == f"limpet-agent {NEXT} (node protocol v14)\n".encode()
    assert site.last_update() == {"from": CURRENT, "to": NEXT, "outcome": "committed"}
    assert not (site.env["LIMPET_AGENT_RUN_DIR"] / "update").exists()


def test_each_refusal_has_the_protocols_words_and_changes_nothing(site, tmp_path):
    link = site.start(pin=False)
    script = impostor(NEXT, "exit 1")
    good, signature = site.offer(script), "release manifest signature failed verification"
    assert link.refusal("update", **good) == signature, "no key is pinned"
    site.cli("update", "pin", site.publisher.key)

    unsigned = {name: good[name] for name in ["version", "url", "sha256"]}
    for offer, words in [
        (unsigned, signature),
        (Publisher(tmp_path, "stranger").offer(NEXT, THIS_MACHINE, script), signature),
        (good | {"version": "7.0.2"}, signature),
        (site.offer(script, version=CURRENT), "not a newer version"),
        (site.offer(script, version="0.16.9"), "not a newer version"),
        (site.offer(script, target="mips-unknown-linux-musl"), "digest mismatch"),
        (good | {"sha256": "0" * 64}, "digest mismatch"),
        (good | {"url": site.offer(b"something else")["url"]}, "digest mismatch"),
        (good | {"url": good["url"] + "0"}, "download failed"),
        (good | {"url": site.plane.url + "/ws/node"}, "download failed"),
        (site.offer(impostor("7.0.2", "")), "installed binary reports a different version"),
        (site.offer(b"\x7fELF and no more"), "installed binary reports a different version"),
    ]:
        assert link.refusal("update", **offer) == words, offer
    assert (site.binary.read_bytes(), site.last_update()) == (site.original, None)

    site.binary.unlink()
    assert link.refusal("update", **good) == "not a compiled agent"


def test_an_agent_that_nothing_supervises_neither_updates_nor_restarts(site):
    link = site.start(supervised=False)
    assert link.ready["runtime"]["supervised"] is False
    assert link.refusal("update", **site.offer(b"unused")) == "not supervised"
    assert link.refusal("service", verb="restart") == "not supervised"
    assert link.refusal("service", verb="stop") == "no service definition"
    assert "needs root, the home /etc/limpet" in link.refusal("service", verb="install")


def test_a_restart_under_an_unknown_supervisor_needs_force(site):
    link = site.start()
    assert link.refusal("service", verb="restart") == "kills panes"
    link.call("service", verb="restart", force=True)
    assert (link.closed(), site.process.wait(30)) == ((1000, "restart"), 0)


def test_a_4406_rolls_back(site):
    site.start().call("update", **site.offer())
    site.plane.accept().close(4406, "protocol v15 required")
    site.assert_rolled_back("the plane refused the new version (4406)")


def test_an_open_link_without_a_command_times_out(site):
    site.start(LIMPET_AGENT_TRIAL_SECONDS="8").call("update", **site.offer())
    assert site.plane.accept().ready["agentVersion"] == NEXT
    site.assert_rolled_back("the new version was not accepted within 8 s")


def test_a_version_that_dies_just_after_its_acceptance_does_not_commit(site):
    site.start().call("update", **site.offer(impostor(NEXT, "kill -USR1 $PPID; exit 3")))
    site.assert_rolled_back("the new version exited 3 times, last with status 3")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_new_version_ends_with_its_guard(site, how):
    site.start().call("update", **site.offer())
    trial = site.plane.accept()
    candidate = Path(f"/proc/{trial.ready['runtime']['service']['pid']}/exe")
    assert candidate.exists()
    site.process.send_signal(how)
    site.process.wait(30)
    trial.closed()
    while candidate.exists():
        time.sleep(0.05)
    assert site.start().ready["agentVersion"] == CURRENT
    assert site.last_update()["outcome"] == "failed"

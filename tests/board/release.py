"""Releases for tests, signed by Debian's minisign, and the faulty agents that go into them."""

import base64
import hashlib
import json
import re
import subprocess
from pathlib import Path

from .debian import ROOT
from .user import dist_agent

MIPSEL = "mipsel-unknown-linux-musl"
THIS_MACHINE = "x86_64-unknown-linux-musl"
CURRENT = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]


def restamped(agent, version):
    """The same agent as another version: its stamp is the one place that says."""
    stamps = list(re.finditer(rb"(limpet-agent-stamp/1 )[0-9.]+( \S+)\n+", agent))
    assert len(stamps) == 1, "an agent has one stamp"
    stamp = stamps[0]
    line = (stamp[1] + version.encode() + stamp[2]).ljust(len(stamp[0]), b"\n")
    return agent[: stamp.start()] + line + agent[stamp.end() :]


def agent_as(version, triple):
    return restamped(dist_agent(triple).read_bytes(), version)


def impostor(version, run):
    """A script that names this version when asked, and does `run` in place of running."""
    return f'#!/bin/sh\n[ "$1" != version ] || exec echo limpet-agent {version}\n{run}\n'.encode()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Publisher:
    def __init__(self, directory, name="publisher"):
        self.directory = Path(directory, name)
        self.directory.mkdir()
        self.secret_file, self.public_file = self.directory / "key", self.directory / "key.pub"
        self._minisign("-G", "-W", "-p", self.public_file)
        self.key = self.public_file.read_text().split()[-1]

    def _minisign(self, *arguments):
        subprocess.run(["minisign", *arguments, "-s", self.secret_file], check=True, capture_output=True)

    def release(self, version, agents):
        """A folder for `limpet release upload`, whatever the files in `agents` ({target: bytes}) really are."""
        folder = self.directory / version
        for target, content in agents.items():
            (folder / target).mkdir(parents=True, exist_ok=True)
            (folder / target / "limpet-agent").write_bytes(content)
        manifest = {"component": "cli-node", "version": version, "nodeProtocol": 14, "minNodeVersion": "0.17.0"}
        manifest |= {"commit": "test", "assets": {f"limpet-agent-{name}": sha256(it) for name, it in agents.items()}}
        (folder / "release-manifest.json").write_text(json.dumps(manifest))
        self._minisign("-S", "-m", folder / "release-manifest.json", "-x", folder / "release-manifest.json.sig")
        (folder / "publisher.pub").write_text(self.public_file.read_text())
        return folder

    def offer(self, version, target, content):
        """The members of an `update` command."""
        folder = self.release(version, {target: content})
        return {
            "version": version,
            "url": f"https://elsewhere.invalid/api/downloads/{sha256(content)}",
            "sha256": sha256(content),
            "manifest": base64.b64encode((folder / "release-manifest.json").read_bytes()).decode(),
            "manifestSig": (folder / "release-manifest.json.sig").read_text(),
        }

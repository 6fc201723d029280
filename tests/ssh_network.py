"""Leased SSH as a test sets it up: a plane, four voter processes, a root, and boards with real SSH servers."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from harness import AGENT, LIMPET, Owner, eventually, run

SSHD, DROPBEAR = "/usr/sbin/sshd", "/usr/sbin/dropbear"
DROPBEAR_ON_MIPS = ["dropbear-bin", "libc6", "libcrypt1", "libgmp10", "libtomcrypt1", "libtommath1", "zlib1g"]
LEASE = 5
# Leaves the shell's session and process group, ignores every signal that it can, and notes each moment it lives.
STUBBORN = "trap '' HUP INT TERM; while :; do cat /proc/uptime >>/dev/shm/alive; sleep 0.05; done"


def boot_time():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Voter(Owner):
    def __init__(self, folder):
        super().__init__(folder, {"LIMPET_DATA_DIR": str(Path(folder) / "data")})
        self.key = self.cli("init").stdout.strip()

    def cli(self, *words, **options):
        return run([LIMPET, "authority", *words], self.env, **options)

    def start(self, *options):
        self.process = self.popen([LIMPET, "authority", "run", *options])

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)


class Person:
    """Someone with a key of their own, signed in to the plane."""

    def __init__(self, plane, name):
        self.plane, self.home = plane, plane.folder.parent / name
        self.key = self.cli("key").stdout.strip()

    def words(self, *words):
        return ["ssh", "--home", self.home, *words]

    def cli(self, *words, **options):
        return self.plane.cli(*self.words(*words), **options)

    def json(self, *words):
        return self.plane.json(*self.words(*words))

    def refusal(self, *words):
        return self.cli(*words, status=1).stderr

    def works(self, node="board"):
        return self.cli("connect", node, input="echo $((6 * 7))\n").stdout == "42\n"

    def spawn(self, *words):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return self.plane.spawn(*self.words(*words), text=True, bufsize=1, **pipes)


class Network:
    def __init__(self, plane, address=None):
        self.plane, self.voters = plane, []
        self.root = Person(plane, "root")
        for _ in range(4):
            self.add_voter()
        created = self.root.json("network", "create", *self.voter_options(self.voters))
        self.fingerprint = created["fingerprint"]
        self.options = ["--plane", address or created["plane"], "--network", self.fingerprint]

    def __enter__(self):
        for voter in self.voters:
            voter.start(*self.options)
        try:
            self.wait_for_voters(4)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for voter in self.voters:
            voter.close()

    def add_voter(self):
        self.voters.append(Voter(self.plane.folder.parent / f"voter-{len(self.voters)}"))
        return self.voters[-1]

    @staticmethod
    def voter_options(voters):
        return [word for voter in voters for word in ["--voter", voter.key]]

    def status(self):
        return self.root.json("status")

    def wait_for_voters(self, count):
        eventually(lambda: sum(voter["online"] for voter in self.status()["voters"]) == count)

    def member(self, name, *rights):
        person = Person(self.plane, name)
        person.cli("join", self.fingerprint)
        self.root.cli("admit", person.key, "--name", name)
        if rights:
            self.root.cli("grant", name, *rights)
        return person

    def terms(self, command="/bin/sh", operator=None):
        return ["--network", self.fingerprint, "--operator", (operator or self.root).key, "--command", str(command)]

    def consent(self, agent, *options, **terms):
        return agent.cli("ssh", "consent", *self.terms(**terms), *options).stdout.split()[-1]

    def board(self, *options, name="board", server=SSHD, command="/bin/sh", **agent_options):
        """A node with a registered service, whose policy allows nothing else that runs code."""
        agent = self.plane.agent(name, **agent_options)
        agent.cli("enroll", self.plane.join(), "--name", name)
        agent.cli("policy", "set", "ssh,update")
        agent.start()
        offer = self.consent(agent, "--server", server, *options, command=command)
        agent.service = self.root.cli("register", name, offer).stdout.strip()
        self.plane.wait_for(name)
        return agent

    @staticmethod
    def start_emulated(board):
        board.sh("mkdir -p /tmp/shm && ln -sf /tmp/shm /dev/")  # as OpenWrt's init does
        board.start_agent()

    def emulated(self, board, name):
        """The same for an emulated board."""
        board.sh(f"limpet-agent enroll {self.plane.join()} --name {name} && limpet-agent policy set ssh,update")
        self.start_emulated(board)
        offer = board.sh(f"limpet-agent ssh consent --auto-accept {' '.join(self.terms())}").split()[-1]
        self.root.cli("register", name, offer)
        self.plane.wait_for(name)


def confined_agent(folder, before=":"):
    """A program that runs the agent in a user namespace with one user, as an agent without root is."""
    program = folder / "confined-agent"
    program.write_text(f'#!/bin/sh\nexec unshare -Ur sh -c \'{before}; exec {AGENT} "$@"\' - "$@"\n')
    program.chmod(0o755)
    return program


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


class Namespace:
    """The processes of the one session that a warden runs."""

    def __init__(self, warden):
        self.warden = warden
        (self.supervisor,) = children(warden)
        # While it is open, no other namespace can get its number.
        self._held = os.open(f"/proc/{self.supervisor}/ns/pid", os.O_RDONLY)
        self._alive = None

    def __del__(self):
        os.close(self._held)
        if self._alive is not None:
            os.close(self._alive)

    def processes(self):
        found, wanted = [], os.fstat(self._held).st_ino
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "ns/pid").stat().st_ino == wanted and "State:\tZ" not in (process / "status").read_text():
                    found.append(int(process.name))
        return found

    def watch_stubborn_child(self):
        path = Path(f"/proc/{self.supervisor}/root/dev/shm/alive")
        eventually(lambda: path.exists() and path.stat().st_size)
        self._alive = os.open(path, os.O_RDONLY)

    def last_alive(self):
        return float(os.pread(self._alive, 1 << 20, 0).splitlines()[-1].split()[0])

    def outlives_a_lease(self):
        until = boot_time() + LEASE + 1
        return eventually(lambda: self.last_alive() > until or not self.processes()) and bool(self.processes())

    def dies_within(self, seconds, since):
        """Judges by the child's own notes, so that a slow test process cannot fail a quick kill."""
        eventually(lambda: not self.processes(), 30)
        return self.last_alive() - since < seconds


class Session(Namespace):
    """A running shell, with a descendant that only the kernel can end."""

    def __init__(self, person, agent, *options):
        self.client = person.spawn("connect", agent.name, *options)
        assert self.ask(f'setsid sh -c "{STUBBORN}" </dev/null >/dev/null 2>&1 & echo up') == "up", self.ending()
        (warden,) = children(agent.process.pid)
        super().__init__(warden)
        self.watch_stubborn_child()
        (self.id,) = [row["id"] for row in person.json("sessions") if row["state"] == "accepted"]

    def ask(self, line):
        self.client.stdin.write(line + "\n")
        return self.client.stdout.readline().strip()

    def ending(self):
        """The client's exit status and messages."""
        self.client.wait(60)
        return self.client.returncode, self.client.stderr.read()

    def was_cut(self, reason):
        status, messages = self.ending()
        assert (status, reason in messages) == (255, True), messages
        return True

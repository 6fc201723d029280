"""The real plane, agent and CLI, as a test drives them. conftest.py makes fixtures of these."""

import fcntl
import json
import os
import pty
import select
import signal
import socket
import ssl
import struct
import subprocess
import termios
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pyte

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(os.environ.get("LIMPET_TEST_BIN", ROOT / "target/debug"))
LIMPET, AGENT = BIN / "limpet", BIN / "limpet-agent"
PATIENCE = 60


def eventually(condition, patience=PATIENCE):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return value


def run(argv, env, status=0, input=None, text=True, timeout=120):
    """Runs to the end and checks the exit status, unless `status` is None."""
    stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
    argv = [str(word) for word in argv]
    done = subprocess.run(argv, env=env, capture_output=True, text=text, timeout=timeout, check=False, **stdin)
    assert status is None or done.returncode == status, done
    return done


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


class Owner:
    """Ends the processes that it started."""

    def __init__(self, folder, env):
        self.folder, self.process, self._started = Path(folder), None, []
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "TERM": "xterm"} | env
        self._log = self.folder / "output.log"
        self._log.touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def popen(self, argv, **options):
        with self._log.open("a") as log:
            options = {"env": self.env, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            self._started.append(subprocess.Popen([str(word) for word in argv], **options))
        return self._started[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def log(self):
        return self._log.read_text(errors="replace")

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        print(f"--- {self.folder.name}\n{self.log()[-4000:]}")


class Plane(Owner):
    """`limpet serve` on loopback, with pinned TLS unless told otherwise."""

    def __init__(self, folder, *options, tls="pinned", port=None, env=None, start=True):
        self.data_dir = Path(folder) / "data"
        super().__init__(folder, {"LIMPET_DATA_DIR": str(self.data_dir)} | (env or {}))
        self.port = port or free_port()
        self.url = f"{'http' if tls == 'off' else 'https'}://127.0.0.1:{self.port}"
        self.options = ["--listen", f"127.0.0.1:{self.port}", "--tls", tls, *options]
        self._agents, self._token = [], None
        if start:
            self.start()

    def start(self):
        earlier = self.log().count("Fingerprint: ")
        self.process = self.popen([LIMPET, "serve", *self.options])
        eventually(lambda: self.process.poll() is not None or self.log().count("Fingerprint: ") > earlier)
        assert self.process.poll() is None, self.log()
        self.fingerprint = self.log().split("Fingerprint: ")[-1].split()[0]

    def cli(self, *words, **options):
        return run([LIMPET, *words], self.env, **options)

    def json(self, *words, **options):
        return json.loads(self.cli("--json", *words, **options).stdout)

    def spawn(self, *words, **options):
        return self.popen([LIMPET, *words], **options)

    def terminal(self, *words, **options):
        return Terminal(self, [LIMPET, *words], **options)

    def join(self, *options):
        return self.json("key", "create", *options)["join"]

    def node(self, name):
        return self.json("node", "show", name)

    def wait_for(self, name, status="online"):
        return eventually(lambda: (node := self.node(name))["status"] == status and node)

    def agent(self, name="board", **options):
        """An agent that is not yet enrolled, and is ended with this plane."""
        self._agents.append(Agent(self.folder.parent / f"agent-{len(self._agents)}-{self.port}", name, **options))
        return self._agents[-1]

    def add(self, name="board", *key_options, enroll=(), status="online", **options):
        """An agent that is enrolled, running and connected."""
        agent = self.agent(name, **options)
        agent.cli("enroll", self.join(*key_options), "--name", name, *enroll)
        agent.start()
        eventually(lambda: (node := self.node(name))["status"] == status and node["connectedAt"])
        return agent

    def local(self, method, path, body=None):
        """One request as the data directory's admin. Returns the status and the parsed body."""
        sending = [] if body is None else ["-H", "content-type: application/json", "--data-binary", "@-"]
        argv = ["curl", "-sS", "-w", "\n%{http_code}", "--unix-socket", "api.sock", "-X", method, *sending]
        options = {"input": json.dumps(body), "cwd": self.data_dir, "capture_output": True, "text": True}
        text, status = subprocess.run([*argv, f"http://localhost{path}"], check=True, **options).stdout.rsplit("\n", 1)
        return int(status), json.loads(text or "null")

    @property
    def token(self):
        """An admin's API token."""
        self._token = self._token or self.local("POST", "/api/tokens", {"name": "test"})[1]["token"]
        return self._token

    def request(self, method, path, body=None, token=True, headers=None):
        """One request over TCP: as an admin, with `token` if it is a string, or else as a stranger."""
        token = self.token if token is True else token
        headers = ({"authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        if body is not None and not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"content-type": "application/json"} | headers
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=PATIENCE, context=trusting())
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            content = response.read()
            return response.status, json.loads(content) if response.headers.get_content_subtype() == "json" else content

    def close(self):
        for agent in self._agents:
            agent.close()
        super().close()


def trusting():
    """For the test's own plane, whose certificate is self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Agent(Owner):
    def __init__(self, folder, name="board", program=AGENT, env=None):
        self.name, self.program = name, program
        self.home, self.run_dir = Path(folder) / "home", Path(folder) / "run"
        own = {"LIMPET_AGENT_HOME": str(self.home), "LIMPET_AGENT_RUN_DIR": str(self.run_dir), "SHELL": "/bin/sh"}
        super().__init__(folder, own | (env or {}))

    def cli(self, *words, **options):
        return run([self.program, *words], self.env, **options)

    def start(self):
        self.process = self.popen([self.program, "run"])

    def config(self):
        return json.loads((self.home / "config.json").read_text())

    def close(self):
        super().close()
        end_listeners(self.run_dir)


def end_listeners(run_dir):
    """Keepers and tmux servers outlive their agent. Each listens in its run directory, which tells its id."""
    for path in [path for path in run_dir.rglob("*") if path.is_socket()]:
        folder = os.open(path.parent, os.O_PATH)
        with suppress(OSError), socket.socket(socket.AF_UNIX) as client:
            client.connect(f"/proc/self/fd/{folder}/{path.name}")
            pid, *_ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            os.kill(pid, signal.SIGKILL)
        os.close(folder)


class Terminal:
    """A program on a pty, and the screen that a person would see."""

    def __init__(self, owner, argv, cols=80, rows=24, env=None):
        self.master, self.slave = pty.openpty()
        self.screen = pyte.Screen(cols, rows)
        self._stream, self.raw = pyte.ByteStream(self.screen), b""
        self.resize(cols, rows)
        self.modes_before = termios.tcgetattr(self.slave)
        ends = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.process = owner.popen(["setsid", "--ctty", *argv], env=owner.env | (env or {}), **ends)

    def __del__(self):
        os.close(self.master)
        os.close(self.slave)

    def resize(self, cols, rows):
        self.screen.resize(rows, cols)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def text(self):
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline and select.select([self.master], [], [], 0)[0]:
            received = os.read(self.master, 65536)
            self.raw += received
            self._stream.feed(received)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def expect(self, wanted, patience=PATIENCE):
        """Waits until the screen shows a string, or satisfies a function."""
        holds = wanted if callable(wanted) else lambda text: wanted in text
        try:
            eventually(lambda: holds(self.text()), patience)
        except AssertionError:
            raise AssertionError(f"the screen never showed {wanted!r}:\n{self.text()}") from None

    def prompt(self):
        self.expect(lambda text: text.rstrip().endswith(("$", "#")))

    def exit_status(self):
        eventually(lambda: self.text() is not None and self.process.poll() is not None)
        self.text()
        return self.process.returncode

    def is_restored(self):
        return termios.tcgetattr(self.slave) == self.modes_before

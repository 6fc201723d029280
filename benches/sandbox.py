"""The namespaces that a benchmark runs in, and the processes that it starts there."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

WORK = Path("/run/bench")
"""In RAM, and private to the sandbox."""
PROMPT = b"ready> "

Argv = Sequence[str | Path]


def is_entered() -> bool:
    return os.environ.get("LIMPET_BENCH_SANDBOX") == "entered"


def enter() -> None:
    """Runs this program again in network, mount and PID namespaces of its own, so that nothing outlives it."""
    if not is_entered():
        if os.geteuid() != 0:
            sys.exit("The benchmarks need root, for their namespaces and sshd. Run them with sudo.")
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        reaper = ["sh", "-c", '"$@"; exit', "sh"]
        environment = {"PATH": os.environ["PATH"] + ":/usr/sbin", "LIMPET_BENCH_SANDBOX": "entered"}
        os.execvpe("unshare", [*unshare, *reaper, sys.executable, *sys.argv], environment)
    run(["ip", "link", "set", "lo", "up"])
    run(
        ["ip", "route", "change", "table", "local", "local", "127.0.0.1", "dev", "lo", "scope", "host", "quickack", "1"]
    )
    for folder in ("/run", "/var/log"):
        run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder])
    Path("/run/sshd").mkdir()
    WORK.mkdir()
    # Every contender logs in to the same plain shell, whatever the machine's own root account looks like.
    for name, text in {
        "passwd": f"root:x:0:0::{WORK}:/bin/sh\nsshd:x:99:65534::/run/sshd:/bin/false\n",
        "shadow": "root:*:19000::::::\n",
        "profile": f"PS1='{PROMPT.decode()}'\n",
    }.items():
        (WORK / name).write_text(text)
        run(["mount", "--bind", WORK / name, f"/etc/{name}"])
    os.environ.update(HOME=str(WORK), SHELL="/bin/sh", TERM="xterm-256color")


def run(argv: Argv, timeout: float = 600, **options: Any) -> str:
    """Runs a command that must succeed, and returns its output."""
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, argv))} exited with {done.returncode}: {done.stderr.strip()}")
    return str(done.stdout)


def wait_for(condition: Callable[[], object], what: str, seconds: float = 30, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(pause)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for_listener(port: int) -> None:
    """Does not connect, since a connection would cost the server a session."""
    table = Path("/proc/thread-self/net/tcp")
    wait_for(lambda: f":{port:04X} 00000000:0000 0A" in table.read_text(), f"a listener on port {port}")


class Daemon:
    """A process and all that it starts. They share a UTS namespace, which finds even those that detach."""

    def __init__(self, argv: Argv, log: Path, environment: dict[str, str] | None = None) -> None:
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                ["unshare", "--uts", *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(environment or {})},
            )

    def _family(self) -> Iterator[Path]:
        namespace = os.readlink(f"/proc/{self.process.pid}/ns/uts")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if os.readlink(process / "ns/uts") == namespace:
                    yield process

    def _read_all(self, name: str) -> Iterator[str]:
        for process in self._family():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                yield (process / name).read_text()

    def _sum(self, name: str, field: str) -> int:
        lines = (line.split() for text in self._read_all(name) for line in text.splitlines())
        return sum(int(line[1]) for line in lines if line[0] == f"{field}:")

    def memory_kib(self, field: str) -> int:
        """`field` is one of smaps_rollup's, such as Pss."""
        return self._sum("smaps_rollup", field)

    def written_bytes(self) -> int:
        return self._sum("io", "write_bytes")

    def cpu_seconds(self) -> float:
        """User and system time, that of children which have ended included."""
        ticks = sum(int(field) for stat in self._read_all("stat") for field in stat.rpartition(")")[2].split()[11:15])
        return ticks / os.sysconf("SC_CLK_TCK")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

"""Limpet and the reverse SSH tunnels, each as an operator, a VPS and a board."""

import contextlib
import http.client
import json
import os
import shlex
import ssl
import tempfile
from pathlib import Path
from typing import Any, Protocol

from network import Loopback
from sandbox import WORK, Argv, Daemon, free_port, run, wait_for, wait_for_listener

ROOT = Path(__file__).resolve().parent.parent
BINARIES = ROOT / "dist/x86_64-unknown-linux-musl"
CIPHER, KEY_EXCHANGE = "chacha20-poly1305@openssh.com", "curve25519-sha256"


class Contender(Protocol):
    """Its methods give the command that an operator would type."""

    name: str
    path: Loopback
    board: list[Daemon]

    def shell(self) -> Argv: ...
    def execute(self, command: str) -> Argv: ...
    def put(self, source: Path, target: Path) -> Argv: ...
    def get(self, source: Path, target: Path) -> Argv: ...
    def forward(self, local_port: int, board_port: int) -> Argv: ...


class Plane:
    """A plane with TLS on, and a CLI that reaches it as a laptop would, until the next plane is made."""

    def __init__(self, program: Path, address: str = "127.0.0.1", parent: Path = WORK, tls: Argv = ("pinned",)) -> None:
        self.program, self.port, self._tls = program, free_port(), tls
        self.url = f"https://{address}:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="limpet-", dir=parent))
        self.start()
        self.empty_rss_kib = self.daemon.memory_kib("Rss")
        fingerprint = (self.folder / "plane.log").read_text().split("Fingerprint: ")[1].split()[0]
        as_admin: Argv = ["curl", "-fsS", "--unix-socket", self.folder / "data/api.sock"]
        self.token = json.loads(run([*as_admin, "--json", '{"name":"bench"}', "http://localhost/api/tokens"]))["token"]
        os.environ["LIMPET_CONFIG_DIR"] = str(self.folder / "laptop")
        self.cli: Argv = [program]
        url = f"pinned://127.0.0.1:{self.port}"
        run([*self.cli, "login", url, "--fingerprint", fingerprint, "--token", self.token])

    def start(self) -> None:
        serve = f"serve --listen 0.0.0.0:{self.port} --public-url {self.url} --tls"
        environment = {"LIMPET_DATA_DIR": str(self.folder / "data")}
        log = self.folder / "plane.log"
        log.unlink(missing_ok=True)
        self.daemon = Daemon([self.program, *serve.split(), *self._tls], log, environment)
        wait_for(lambda: "Fingerprint: " in log.read_text() or self.daemon.process.poll() is not None, "the plane")
        if self.daemon.process.poll() is not None:
            raise RuntimeError(f"the plane did not start: {log.read_text()}")

    def json(self, *arguments: str) -> Any:
        return json.loads(run([*self.cli, *arguments, "--json"]))

    def api(self, method: str, path: str, body: object = None) -> Any:
        # The plane's own certificate has no issuer to check, and nothing else runs in this namespace.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=tls)) as client:
            client.request(method, path, None if body is None else json.dumps(body), headers)
            response = client.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path} answered {response.status}: {text}")
        return json.loads(text or "null")

    def online(self) -> int:
        return len(self.json("nodes", "--status", "online"))


class Limpet:
    """Through the CLI, on `limpet/1`."""

    name = "Limpet"

    def __init__(self, path: Loopback, program: Path, agent: Path) -> None:
        self.path, self.plane = path, self._plane(program, path.vps)
        self.cli, self.home = self.plane.cli, self.plane.folder / "agent"
        settings = {"LIMPET_AGENT_HOME": str(self.home), "SSL_CERT_FILE": str(WORK / f"{path.vps}.crt")}
        enrollment = self._enrollment(self.plane.json("key", "create"))
        # Pages of a binary that was just built would count as the process's own dirty memory.
        run(["sync", agent])
        with path.on_board():
            run([agent, "enroll", *enrollment, "--name", "board"], env={**os.environ, **settings})
            self.board = [Daemon([agent, "run"], self.plane.folder / "agent.log", settings)]
        wait_for(self.plane.online, "the agent's link")

    def _plane(self, program: Path, address: str) -> Plane:
        return Plane(program, address)

    def _enrollment(self, key: dict[str, str]) -> Argv:
        return [key["join"]]

    def shell(self) -> Argv:
        return [*self.cli, "shell", "board"]

    def execute(self, command: str) -> Argv:
        return [*self.cli, "exec", "board", "--", command]

    def put(self, source: Path, target: Path) -> Argv:
        return [*self.cli, "cp", *(["-r"] if source.is_dir() else []), source, f"board:{target}"]

    def get(self, source: Path, target: Path) -> Argv:
        return [*self.cli, "cp", *(["-r"] if source.is_dir() else []), f"board:{source}", target]

    def forward(self, local_port: int, board_port: int) -> Argv:
        return [*self.cli, "forward", "board", f"{local_port}:127.0.0.1:{board_port}"]


class LimpetPlain(Limpet):
    """On plain protocol 14, which has terminals but no streams, and trusts a certificate in place of a pin."""

    def _plane(self, program: Path, address: str) -> Plane:
        certificate, key = WORK / f"{address}.crt", WORK / f"{address}.key"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=plane"
        extensions = f"-addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
        run([*request.split(), *extensions.split(), "-out", certificate, "-keyout", key])
        return Plane(program, address, tls=["files", "--tls-cert", certificate, "--tls-key", key])

    def _enrollment(self, key: dict[str, str]) -> Argv:
        return ["--server", self.plane.url, "--key", key["key"]]


class LimpetApi(Limpet):
    """Copies through the routes that the console uses."""

    def _curl(self, remote: Path) -> Argv:
        url = f"{self.plane.url}/api/nodes/board/file?path={remote}"
        return ["curl", "-fsSk", "-H", f"Authorization: Bearer {self.plane.token}", url]

    def put(self, source: Path, target: Path) -> Argv:
        return [*self._curl(target), "-o", "/dev/null", "--upload-file", source]

    def get(self, source: Path, target: Path) -> Argv:
        return [*self._curl(source), "-o", target]


class Tunnel:
    """The board holds `ssh -R` to the VPS, and the operator jumps through it. Only the board's software differs."""

    def __init__(self, path: Loopback, name: str) -> None:
        self.path, self.name = path, name
        self._folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=WORK))
        self._key, self._config = WORK / "key", self._folder / "ssh_config"
        if not self._key.exists():
            run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._key])
            run(["dropbearconvert", "openssh", "dropbear", self._key, WORK / "key.dropbear"])
            (WORK / ".ssh").mkdir()
            (WORK / ".ssh/authorized_keys").write_text((WORK / "key.pub").read_text())
        public_key = (WORK / "key.pub").read_text()
        vps_port, tunnel_port, board_port = free_port(), free_port(), free_port()
        (self._folder / "known_hosts").write_text(f"bench {public_key}")
        self._config.write_text(
            f"Host board\n HostName 127.0.0.1\n Port {tunnel_port}\n ProxyJump vps\n"
            f"Host vps\n HostName {path.vps}\n Port {vps_port}\n"
            f"Host *\n IdentityFile {self._key}\n Ciphers {CIPHER}\n KexAlgorithms {KEY_EXCHANGE}\n"
            f" HostKeyAlias bench\n UserKnownHostsFile {self._folder}/known_hosts\n"
            " UpdateHostKeys no\n BatchMode yes\n PreferredAuthentications publickey\n"
        )
        self._ssh: Argv = ["ssh", "-F", self._config]
        self._start(self._sshd(f"{path.vps}:{vps_port}"))
        wait_for_listener(vps_port)
        reverse = ["-N", "-R", f"{tunnel_port}:127.0.0.1:{board_port}"]
        server, client = self._sshd(f"127.0.0.1:{board_port}"), [*self._ssh, *reverse, "vps"]
        if name == "Dropbear":
            window, key = ["-W", "1048576"], WORK / "key.dropbear"
            server = ["dropbear", "-F", "-E", "-m", *window, "-r", key, "-p", f"127.0.0.1:{board_port}"]
            client = ["dbclient", "-y", *window, "-c", CIPHER, "-i", key, *reverse, "-p", str(vps_port), path.vps]
        with path.on_board():
            self.board = [self._start(server), self._start(client)]
            wait_for_listener(board_port)
        wait_for_listener(tunnel_port)

    def _start(self, argv: Argv) -> Daemon:
        return Daemon(argv, self._folder / "log")

    def _sshd(self, address: str) -> Argv:
        options = [f"ListenAddress={address}", "UsePAM=no", "PrintMotd=no", "PrintLastLog=no", "PidFile=none"]
        return ["/usr/sbin/sshd", "-D", "-e", "-f", "/dev/null", "-h", self._key, *(f"-o{each}" for each in options)]

    def shell(self) -> Argv:
        return [*self._ssh, "board"]

    def execute(self, command: str) -> Argv:
        return [*self._ssh, "board", command]

    # `scp -O` and tar stream, where SFTP would wait for round trips.
    def put(self, source: Path, target: Path) -> Argv:
        if source.is_dir():
            return ["sh", "-c", f"tar -cC {source} . | {self._remote(f'mkdir {target} && tar -xC {target}')}"]
        return ["scp", "-O", "-F", self._config, source, f"board:{target}"]

    def get(self, source: Path, target: Path) -> Argv:
        if source.is_dir():
            return ["sh", "-c", f"mkdir {target} && {self._remote(f'tar -cC {source} .')} | tar -xC {target}"]
        return ["scp", "-O", "-F", self._config, f"board:{source}", target]

    def _remote(self, command: str) -> str:
        return shlex.join(map(str, self.execute(command)))

    def forward(self, local_port: int, board_port: int) -> Argv:
        return [*self._ssh, "-N", "-L", f"127.0.0.1:{local_port}:127.0.0.1:{board_port}", "board"]

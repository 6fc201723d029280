"""`forward` and `stdio`, and stock ssh, scp, rsync and Ansible through them."""

import hashlib
import json
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fleet import Relay, behind, forward, read_all, serving
from harness import LIMPET, eventually, free_port, run

ANSIBLE = Path(sys.executable).with_name("ansible")


def answer_after_the_end(connection):
    connection.sendall(hashlib.sha256(read_all(connection)).digest())


def echo(connection):
    while chunk := connection.recv(1 << 16):
        connection.sendall(chunk)


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def echoes(port):
    with connect(port) as connection:
        try:
            connection.sendall(b"hello")
            return connection.recv(5) == b"hello"
        except ConnectionError:
            return False


def test_many_connections_at_once_each_with_a_half_close(plane, agent):
    with serving(answer_after_the_end) as target:
        _, port = forward(plane, "board", target)
        connections = [connect(port) for _ in range(200)]

        def converse(number):
            request = random.Random(number).randbytes(1_000_000 if number == 0 else number * 50)
            with connections[number] as connection:
                connection.sendall(request)
                connection.shutdown(socket.SHUT_WR)
                return read_all(connection) == hashlib.sha256(request).digest()

        assert all(ThreadPoolExecutor(16).map(converse, range(200)))


def test_the_far_end_may_close_first_and_still_listen(plane, agent):
    heard = []

    def speak_then_listen(connection):
        connection.sendall(b"greeting")
        connection.shutdown(socket.SHUT_WR)
        heard.append(read_all(connection))

    with serving(speak_then_listen) as target:
        with connect(forward(plane, "board", target)[1]) as connection:
            assert read_all(connection) == b"greeting"
            connection.sendall(b"reply")
        assert eventually(lambda: heard) == [b"reply"]


def test_a_stalled_connection_holds_up_no_other(plane, agent):
    with serving(echo) as target:
        _, port = forward(plane, "board", target)
        with connect(port) as stalled:
            stalled.settimeout(2)
            with pytest.raises(TimeoutError):
                for _ in range(5000):
                    stalled.sendall(bytes(1 << 16))
            assert echoes(port)


def test_it_listens_on_loopback_alone_unless_told(plane, agent):
    with serving(echo) as target:
        tunnels = [f"0:localhost:{target}", f"127.0.0.2:0:127.0.0.1:{target}"]
        process = plane.spawn("forward", "board", *tunnels, stdout=subprocess.PIPE, text=True)
        usual, chosen = (process.stdout.readline().split()[1].split(":") for _ in tunnels)
        assert (usual[0], chosen[0]) == ("127.0.0.1", "127.0.0.2") and echoes(int(usual[1]))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", int(usual[1])))
        assert "cannot listen" in plane.cli("forward", "board", f"{target}:localhost:1", status=1).stderr
        process.terminate()
        assert process.wait() == 0
    assert "LPORT:HOST:PORT" in plane.cli("forward", "board", "80:80", status=2).stderr


@pytest.mark.parametrize("victim", ["link", "plane"])
def test_a_lost_link_resets_its_connections_and_the_port_lives_on(plane, victim):
    with Relay(plane.port) as relay, serving(echo) as target:
        behind(relay, plane)
        _, port = forward(plane, "board", target)
        with connect(port) as connection:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
            if victim == "plane":
                plane.kill()
                plane.start()
            relay.cut()
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        eventually(lambda: echoes(port))


def test_stdio_passes_bytes_and_the_half_close_and_explains_a_refusal(plane, agent):
    request = random.Random(1).randbytes(1_000_000)
    with serving(answer_after_the_end) as target:
        done = plane.cli("stdio", "board", f"127.0.0.1:{target}", input=request, text=False)
        assert done.stdout == hashlib.sha256(request).digest()
        agent.cli("policy", "forward", "loopback:1")
        stdio = ["stdio", "board", f"127.0.0.1:{target}"]
        eventually(lambda: "refused by the board's policy" in plane.cli(*stdio, status=None).stderr)
    agent.cli("policy", "reset")
    eventually(lambda: "Connection refused" in plane.cli(*stdio, status=None).stderr)


class SshServer:
    """OpenSSH or Dropbear on loopback, for an account that exists only in its own namespaces."""

    def __init__(self, owner, folder, kind):
        self.home, self.port, self.key = folder / "account", free_port(), folder / "key"
        (self.home / ".ssh").mkdir(mode=0o700, parents=True)
        self.home.chmod(0o700)
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], owner.env)
        self.key.with_suffix(".pub").rename(self.home / ".ssh/authorized_keys")
        (folder / "passwd").write_text(f"field:*:1000:1000::{self.home}:/bin/sh\n")
        if kind == "openssh":
            run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "host"], owner.env)
            options = [f"ListenAddress=127.0.0.1:{self.port}", "StrictModes=no", "PidFile=none"]
            options += ["Subsystem=sftp internal-sftp"]
            server = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", folder / "host", *(f"-o{o}" for o in options)]
        else:
            run(["dropbearkey", "-t", "ed25519", "-f", folder / "host"], owner.env)
            server = ["/usr/sbin/dropbear", "-FE", "-r", folder / "host", "-p", f"127.0.0.1:{self.port}"]
            server += ["-P", folder / "pid"]
        become = f'mount --bind {folder}/passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
        owner.popen(["unshare", "--map-root-user", "--mount", "sh", "-c", become, "sh", *server])
        eventually(self.is_listening)
        self.generating = ["--user", "field", "--port", self.port]
        self.client_config = f"""Host *
            IdentityFile {self.key}
            IdentitiesOnly yes
            BatchMode yes
            UserKnownHostsFile {folder}/known_hosts
            StrictHostKeyChecking accept-new
        """

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.mark.parametrize("kind", ["openssh", "dropbear"])
def test_stock_ssh_scp_rsync_and_ansible_work(plane, tmp_path, kind):
    server = SshServer(plane.add("router-7", "--tag", "site-a"), tmp_path, kind)
    # The generated files must name the plane themselves, even at an awkward path.
    data_dir = tmp_path / "it's 100% here"
    data_dir.symlink_to(plane.data_dir)
    env = {"PATH": plane.env["PATH"], "HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}

    def generated(*words):
        return run([LIMPET, "--data-dir", data_dir, *words, *server.generating], env).stdout

    config = tmp_path / "ssh_config"
    config.write_text(generated("ssh-config") + server.client_config)
    assert run(["ssh", "-F", config, "router-7", "cat; exit 3"], env, input="typed", status=3).stdout == "typed"

    content = random.Random(1).randbytes(300_000)
    (tmp_path / "file").write_bytes(content)
    legacy = ["-O"] * (kind == "dropbear")
    run(["scp", *legacy, "-F", config, tmp_path / "file", "router-7.limpet:copy"], env)
    run(["rsync", "-e", f"ssh -F {config}", "router-7:copy", tmp_path / "back"], env)
    assert (server.home / "copy").read_bytes() == (tmp_path / "back").read_bytes() == content

    config.write_text(server.client_config)
    env |= {"ANSIBLE_SSH_ARGS": f"-F {config}", "ANSIBLE_SSH_USETTY": "false", "ANSIBLE_PIPELINING": "true"}
    if kind == "openssh":
        inventory, module = (
            tmp_path / "hosts.ini",
            ["-m", "command", "-e", "ansible_python_interpreter=/usr/bin/python3"],
        )
        inventory.write_text(generated("inventory"))
    else:
        inventory, module = tmp_path / "hosts.json", ["-m", "raw"]
        inventory.write_text(generated("inventory", "--json"))
    run([ANSIBLE, "-i", inventory, "site_a", *module, "-a", "touch managed"], env)
    assert (server.home / "managed").exists()


def test_a_boards_name_cannot_break_or_hijack_a_generated_config(plane, tmp_path):
    names = ["*", "git.example.org", "localhost", "a b", "a-b", "-oProxyCommand=x", "{{ 1 + 1 }} [all:vars]", "$(x) %h"]
    for name in names:
        plane.agent().cli("enroll", plane.join("--tag", "site:1,all"), f"--name={name}")
    plane.agent().cli("enroll", plane.join("--approve"), "--name", "pending")
    ids = {node["name"]: node["id"] for node in plane.json("nodes")}
    hosts = {entry["node"]: entry["host"] for entry in plane.json("ssh-config")}
    assert sorted(hosts) == sorted(names) and len(set(hosts.values())) == len(names) and hosts["a-b"] == "a-b"
    config = tmp_path / "ssh_config"
    config.write_text(plane.cli("ssh-config").stdout)

    def settings(host):
        return dict(
            line.split(" ", 1) for line in run(["ssh", "-G", "-F", config, host], plane.env).stdout.splitlines()
        )

    assert all(settings(host)["hostname"] == ids[name] for name, host in hosts.items())
    assert not any("proxycommand" in settings(host) for host in ["git.example.org", "localhost", "anything"])

    (tmp_path / "hosts.ini").write_text(plane.cli("inventory").stdout)
    listing = [ANSIBLE.with_name("ansible-inventory"), "-i", tmp_path / "hosts.ini", "--list"]
    done = run(listing, plane.env | {"LC_ALL": "C.UTF-8"})
    groups = json.loads(done.stdout)
    assert "[WARNING]" not in done.stderr and sorted(groups["site_1"]["hosts"]) == sorted(hosts.values())

"""Leased SSH as people use it: setting it up, connecting, and being refused."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest
from harness import LIMPET, Owner, eventually, free_port, run
from ssh_network import DROPBEAR, SSHD, Network, Person, Session, confined_agent


@pytest.fixture
def network(plane):
    with Network(plane) as network:
        yield network


def test_the_demo_works_twice_and_leaves_the_machine_unchanged(tmp_path):
    def machine():
        return Path("/etc/passwd").read_text(), Path("/run/sshd").exists(), Path("/dev/shm/limpet").exists()

    before = machine()
    with Owner(
        tmp_path, {"LIMPET_DATA_DIR": str(tmp_path / "data"), "LIMPET_AGENT_RUN_DIR": str(tmp_path / "run")}
    ) as demo:
        for runs in (1, 2):
            demo.process = demo.popen([LIMPET, "demo", "--ssh", "--listen", f"127.0.0.1:{free_port()}"])
            try:
                eventually(lambda n=runs: demo.process.poll() is not None or demo.log().count("ssh connect demo") == n)
                done = run([LIMPET, "ssh", "connect", "demo"], demo.env, input="id -un; exit 3\n", status=3)
            finally:
                status = demo.stop()
            assert (status, done.stdout, "ends in 4m" in done.stderr) == (0, "HyperNetService\n", True)
    assert machine() == before


@pytest.mark.parametrize("server", [SSHD, DROPBEAR])
@pytest.mark.parametrize("confined", [False, True])
def test_a_session_is_confined_and_has_a_terminal(plane, network, tmp_path, server, confined):
    options = {"program": confined_agent(tmp_path)} if confined else {}
    board = network.board("--auto-accept", "--pty", server=server, **options)
    script = f"""id -un; echo $0; tr -d '\\0' </proc/1/cmdline | cut -c 1-25
        cat {board.home}/config.json /proc/1/cwd/service 2>/dev/null; touch $0 2>/dev/null || echo read-only
    """
    lines = network.root.cli("connect", "board", input=script).stdout.splitlines()
    assert lines == ["HyperNetService", "/dev/shm/limpet/bin/sh", "limpet-agentsshsupervisor", "read-only"]
    terminal = plane.terminal(*network.root.words("connect", "board"))
    terminal.prompt()
    terminal.type("tty; exit 4\n")
    terminal.expect("/dev/pts/")
    assert terminal.exit_status() == 4


@pytest.mark.parametrize("server", [SSHD, DROPBEAR])
def test_a_members_own_options_get_no_terminal_forwarding_or_command(plane, network, tmp_path, server):
    command = tmp_path / "pinned"
    command.write_text("#!/bin/sh\ntty\nexit 0\n")
    command.chmod(0o755)
    network.board("--auto-accept", server=server, command=command)

    def with_options(before, after=""):
        wrapper = tmp_path / "bin/ssh"
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/ssh {before} "$@" {after}\n')
        wrapper.chmod(0o755)
        env = plane.env | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
        return run([LIMPET, *network.root.words("connect", "board")], env, status=None)

    assert with_options("", "echo other").stdout == "not a tty\n"
    assert "PTY allocation request failed" in with_options("", "-tt").stderr
    assert "forwarding failed" in with_options(f"-W 127.0.0.1:{plane.port}").stderr
    assert "forwarding failed" in with_options(f"-N -o ExitOnForwardFailure=yes -R {free_port()}:127.0.0.1:1").stderr
    assert "Permission denied" in with_options("-l root").stderr


def test_a_plane_has_one_network_unless_an_admin_replaces_it(plane, network):
    other, voters = Person(plane, "other"), [network.add_voter() for _ in range(4)]
    create = ["network", "create", *network.voter_options(voters)]
    assert "four different" in other.refusal(*create[:-1], voters[0].key)
    assert "--replace" in other.refusal(*create)
    fingerprint = other.json(*create, "--replace")["fingerprint"]
    plane.kill()
    plane.start()
    for voter in voters:
        voter.start(*network.options[:-1], fingerprint)
    network.wait_for_voters(4)
    other.cli("admit", network.root.key, "--name", "bob")
    assert "does not match the fingerprint" in network.root.refusal("members")


def test_bytes_pass_unchanged_both_ways(network):
    network.board("--auto-accept", command="/bin/cat")
    payload = os.urandom(5 << 20)
    assert network.root.cli("connect", "board", input=payload, text=False).stdout == payload


def test_a_member_needs_admission_a_grant_and_acceptance(plane, network):
    network.board()
    bob = Person(plane, "bob")
    assert "limpet ssh join" in bob.refusal("connect", "board")
    assert "does not match the fingerprint" in bob.refusal("join", "ab" * 32)
    bob.cli("join", f" {network.fingerprint.upper()}\r\n")
    assert "not admitted" in bob.refusal("connect", "board")
    assert "not a member" in bob.refusal("admit", bob.key, "--name", "bob")
    network.root.cli("admit", bob.key, "--name", "bob", "--for", "1h")
    assert "limpet ssh grant" in bob.refusal("connect", "board")
    assert "may not" in bob.refusal("grant", "bob", "connect")
    network.root.cli("grant", "bob", "connect", "--service", "board")
    assert "no SSH service" in bob.refusal("connect", "bord")

    client = bob.spawn("connect", "BOARD")
    session = client.stderr.readline().split()[-1]
    assert "may not" in bob.refusal("accept", session)
    (accepted,) = network.root.json("accept", session)
    assert (accepted["memberName"], accepted["state"]) == ("bob", "accepted")
    assert client.communicate("echo in\n", timeout=60)[0] == "in\n"
    assert [(row["memberName"], row["state"]) for row in bob.json("sessions")] == [("bob", "revoked")]
    for listing, word in [("services", "operator"), ("sessions", "bob"), ("members", "in 59m"), ("grants", "manage")]:
        assert word in bob.cli(listing).stdout


def test_from_a_laptop_the_voters_decide_and_not_the_planes_grants(plane, network, tmp_path):
    network.board("--auto-accept")
    plane.cli("user", "add", "ann")
    token = plane.request("POST", "/api/tokens", {"name": "laptop", "user": "ann"})[1]["token"]
    laptop = {"PATH": os.environ["PATH"], "LIMPET_CONFIG_DIR": str(tmp_path / "laptop"), "LIMPET_TOKEN": token}
    run([LIMPET, "login", plane.url, "--fingerprint", plane.fingerprint], laptop)
    key = run([LIMPET, "ssh", "join", network.fingerprint], laptop).stdout.strip()
    assert (tmp_path / "laptop/ssh/key").stat().st_mode & 0o777 == 0o600
    assert "not a member" in run([LIMPET, "ssh", "members"], laptop, status=1).stderr
    network.root.cli("admit", key, "--name", "ann")
    network.root.cli("grant", "ann", "connect")
    assert run([LIMPET, "ssh", "connect", "board"], laptop, input="echo in\n").stdout == "in\n"

    def visible():
        overview = plane.request("GET", "/api/ssh", token=token)[1]
        return [len(overview[part]) for part in ["services", "sessions", "members", "grants"]]

    assert visible() == [0, 0, 0, 0]
    plane.cli("user", "grant", "ann", "--node", "board")
    assert visible() == [1, 1, 0, 0]
    create = ["network", "create", "--replace", *network.voter_options(network.voters)]
    assert "admin" in run([LIMPET, "ssh", "--home", tmp_path / "other", *create], laptop, status=1).stderr


def test_a_service_has_one_session_at_a_time(plane, network):
    session = Session(network.root, network.board("--auto-accept"))
    assert "another session" in network.root.refusal("connect", "board")
    assert session.ask("echo still") == "still"
    status, overview = plane.request("GET", "/api/ssh")
    assert (status, sorted(row["state"] for row in overview["sessions"])) == (200, ["revoked", "running"])
    assert (overview["network"]["state"], overview["services"][0]["name"]) == ("ok", "board")
    assert plane.request("GET", "/api/ssh", token=None)[0] == 401


def test_an_ssh_key_of_ones_own_is_reserved_for_good(network, tmp_path):
    network.board("--auto-accept", "--max-seconds", "60")
    for name, kind in [("my key", "ed25519"), ("old", "ecdsa")]:
        subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", tmp_path / name], check=True)
    own = ["--identity", tmp_path / "my key"]
    session = network.root.cli("request", "board", *own).stdout.strip()
    assert "same --identity" in network.root.refusal("connect", "board", "--session", session)
    assert network.root.cli("connect", "board", "--session", session, *own, input="echo in\n").stdout == "in\n"
    assert "another use or owner" in network.member("bob", "connect").refusal("request", "board", *own)
    assert "not an Ed25519 key" in network.root.refusal("request", "board", "--identity", tmp_path / "old")
    assert "at most 60 seconds" in network.root.refusal("request", "board", "--seconds", "61")


def test_operator_registrar_and_manager_can_be_three_people(plane, network, agent):
    operator, registrar, manager = [
        network.member(*words) for words in [["op"], ["reg", "register"], ["man", "manage"]]
    ]
    offer = network.consent(agent, "--auto-accept", operator=operator)
    assert "consented to the operator" in network.root.refusal("register", "board", offer)
    assert "damaged" in operator.refusal("register", "board", offer[:-9])
    assert "not the one given" in operator.refusal("register", "board", offer, "--sha256", "ab" * 32)
    assert "`register` right" in operator.refusal("register", "board", offer)
    pin, wrapped = hashlib.sha256(Path("/bin/sh").read_bytes()).hexdigest(), f"{offer[:70]}\r\n {offer[70:]}"
    signed = operator.cli("register", "board", wrapped, "--sha256", pin, "--sign-only").stdout
    assert "`manage` right" in registrar.refusal("register", "board", signed)
    manager.cli("register", "board", signed)
    assert network.root.works()
    # The plane can rename a node, but not make a member mistake one service for another.
    plane.cli("node", "rename", "board", "other")
    assert 'offers the service "board"' in network.root.refusal("connect", "other")
    assert network.root.works()


def test_a_changed_command_is_refused(network, tmp_path):
    command = tmp_path / "pinned"
    command.write_text("#!/bin/sh\nexec /bin/sh\n")
    command.chmod(0o755)
    network.board("--auto-accept", command=command)
    assert network.root.works()
    command.write_text("#!/bin/sh\nexec /bin/sh \n")
    assert "the command has changed" in network.root.refusal("connect", "board")


def test_a_changed_host_key_is_refused(network):
    board = network.board("--auto-accept")
    (board.home / "ssh/host_key").write_bytes(b"\1" + os.urandom(32))
    assert "the host key has changed" in network.root.refusal("connect", "board")


def test_the_member_refuses_a_server_with_another_host_key(network, tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    impostor = tmp_path / "sshd"
    impostor.write_text(f"#!/bin/sh\nexec {SSHD} -i -f /dev/null -h {tmp_path}/key\n")
    impostor.chmod(0o755)
    network.board("--auto-accept", server=impostor)
    assert "Host key verification failed" in network.root.cli("connect", "board", status=255).stderr


def test_a_missing_floor_is_never_recreated(network):
    board = network.board("--auto-accept")
    assert network.root.works()
    floor = board.home / "ssh/requester"
    floor.unlink()
    assert "floor is missing" in network.root.refusal("connect", "board")
    assert "floor is missing" in network.root.refusal("fence", "board")
    assert "floor is missing" in board.cli("ssh", "fence", status=1).stderr
    assert "consented already" in board.cli("ssh", "consent", *network.terms(), status=1).stderr
    assert not floor.exists()

    board.cli("ssh", "withdraw")
    offer = network.consent(board, "--auto-accept")
    assert "limpet ssh withdraw board" in network.root.refusal("register", "board", offer)
    network.root.cli("withdraw", "board")
    assert network.root.cli("register", "board", offer).stdout.strip() != board.service
    assert network.root.works()

    (network.root.home / "floor").unlink()
    assert "no network is pinned" in network.root.refusal("connect", "board")


def test_without_pid_namespaces_or_the_policys_leave_it_is_refused(plane, network, tmp_path):
    program = confined_agent(tmp_path, "echo 0 >/proc/sys/user/max_pid_namespaces")
    board = network.board("--auto-accept", program=program)
    assert "needs PID and mount namespaces" in network.root.refusal("connect", "board")
    board.cli("policy", "deny", "ssh")
    eventually(lambda: "refused by the board's policy" in network.root.refusal("connect", "board"))


def test_bad_consent_is_explained(plane, tmp_path):
    agent, key = plane.agent(), Person(plane, "someone").key
    good = {"--network": "ab" * 32, "--operator": key, "--command": "/bin/sh"}
    for change, status, words in [
        ({"--network": "ab"}, 2, "64 hexadecimal"),
        ({"--operator": "01" + "00" * 31}, 2, "limpet ssh key"),
        ({"--command": "/bin/sh -c id"}, 2, "put arguments in a script"),
        ({"--command": "/etc/passwd"}, 1, "not an executable file"),
        ({"--max-seconds": "0"}, 2, "1 to 300"),
        ({"--max-seconds": "301"}, 2, "1 to 300"),
        ({"--purpose": "a\x1b[2J"}, 2, "control characters"),
        ({"--server": str(tmp_path / "none")}, 1, "no SSH server"),
    ]:
        options = [word for pair in (good | change).items() for word in pair]
        assert words in agent.cli("ssh", "consent", *options, status=status).stderr
    assert "no SSH consent" in agent.cli("ssh", "status", status=1).stderr

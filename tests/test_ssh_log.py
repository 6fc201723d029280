"""The voters' log through crashes, restores and new epochs, and both ends against a plane that lies."""

import base64
import queue
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from harness import eventually, trusting
from ssh_network import LEASE, STUBBORN, Namespace, Network, Session, Voter, boot_time
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

# Postcard's numbers for the variants that these tests read or write.
READ, NOTICE = 3, 4
ANSWER = 2
PROPOSE, SIGNED = 7, 10
SIGNATURE_BYTES = 101


@pytest.fixture
def network(plane):
    with Network(plane) as network:
        yield network


def members(network):
    return {row["name"]: row["state"] for row in network.root.json("members")}


def restart(network, voters=4):
    network.plane.start()
    network.wait_for_voters(voters)


def test_a_voter_catches_up_and_then_counts(network):
    late, other = network.voters[:2]
    late.kill()
    network.member("bob")
    # More entries than one round of catching up carries.
    network.root.cli("grant", "bob", *["connect"] * 70)
    assert network.status()["network"]["state"] == "degraded"
    assert late.status()["height"] == 0
    late.start()
    network.wait_for_voters(4)
    other.kill()
    network.root.cli("revoke", "member", "bob")
    eventually(lambda: late.status()["height"] == 72)


def test_a_voter_that_has_lost_its_store_does_not_vote(network, tmp_path):
    voter = network.voters[0]
    assert "already running" in voter.cli("run", status=1).stderr
    voter.kill()
    assert "another network" in voter.cli("run", "--network", "ab" * 32, status=1).stderr
    shutil.rmtree(voter.folder / "data/voter")
    assert "holds no voter" in voter.cli("run", status=1).stderr
    assert voter.cli("init").stdout.strip() != voter.key
    voter.start()
    eventually(lambda: "is not a voter in this epoch" in voter.log())
    with Voter(tmp_path / "new") as new:
        assert "needs --plane and --network" in new.cli("run", status=1).stderr


@pytest.mark.parametrize("restored", [False, True])
def test_a_starting_plane_finishes_the_open_entry(plane, network, tmp_path, restored):
    plane.cli("backup", tmp_path / "backup")
    bob = network.member("bob")
    for voter in network.voters[2:]:
        voter.process.send_signal(signal.SIGSTOP)
    assert "NOT certified" in network.root.refusal("revoke", "member", bob.key)
    assert members(network)["bob"] == "active"
    for process in [plane, *network.voters]:
        process.kill()
    if restored:
        shutil.rmtree(plane.data_dir)
        plane.cli("restore", tmp_path / "backup")
    for voter in network.voters[1:]:
        voter.start()
    restart(network, 3)
    eventually(lambda: network.status()["network"]["height"] == 2)
    assert members(network)["bob"] == "revoked"
    network.member("carol")


def test_a_revocation_handed_to_voters_ends_a_session_and_reaches_the_next_epoch(plane, network):
    board, bob = network.board("--auto-accept"), network.member("bob", "connect")
    session = Session(bob, board)
    forged = bob.cli("revoke", "member", network.root.key, "--direct").stdout
    assert "may not" in network.voters[0].cli("revoke", forged, status=1).stderr
    revocation = network.root.cli("revoke", "member", bob.key, "--direct").stdout
    assert "damaged" in network.voters[0].cli("revoke", "revocation_!", status=1).stderr
    for voter in network.voters[:3]:
        voter.cli("revoke", revocation)
    assert session.dies_within(LEASE, boot_time())
    assert members(network)["bob"] == "active"

    for process in [plane, *network.voters]:
        process.kill()
    offline = network.root.refusal("revoke", "member", bob.key)
    assert "NOT certified" in offline and f"limpet authority revoke {revocation}" in offline
    network.voters[3].cli("revoke", revocation)
    for voter in network.voters:
        voter.start()
    restart(network)
    assert "not admitted" in bob.refusal("connect", "board")
    network.root.cli("network", "epoch")
    assert members(network)["bob"] == "revoked"
    eventually(lambda: [voter["heldRevocations"] for voter in network.status()["voters"]] == [0] * 4)


def test_a_new_epoch_replaces_lost_voters_and_boards_follow(network):
    network.board("--auto-accept")
    bob = network.member("bob", "connect")
    assert bob.works()
    lost, kept = network.voters[:2], network.voters[2:]
    for voter in lost:
        voter.kill()
    new = [network.add_voter(), network.add_voter()]
    epoch = ["network", "epoch", *network.voter_options(kept + new)]
    assert "only a root" in bob.refusal(*epoch)
    assert "--reports 2" in network.root.refusal(*epoch)
    network.root.cli(*epoch, "--reports", "2")
    for voter in new:
        voter.start(*network.options)
    network.wait_for_voters(4)
    assert network.status()["network"]["epoch"] == 1
    assert bob.works()
    lost[0].start()
    eventually(lambda: "is not a voter in this epoch" in lost[0].log())


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def framed(message):
    return len(message).to_bytes(4) + message


def propose(network, voter, revocation, at):
    """Plays a plane that offers a voter the epoch's first entry. Returns whether the voter signed it."""
    intent = base64.urlsafe_b64decode(revocation.strip().removeprefix("revocation_") + "==")
    entry = bytes.fromhex(f"86 0e 01 01 5820{network.fingerprint} 1b{at:016x} 59{len(intent):04x}") + intent
    replies = queue.Queue()

    def offer(connection):
        with suppress(ConnectionClosed):
            connection.send(framed(bytes([PROPOSE, 1]) + varint(len(entry)) + entry))
            replies.put(connection.recv())

    voter.kill()
    with serve(offer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        voter.start("--plane", f"http://127.0.0.1:{server.socket.getsockname()[1]}")
        reply = replies.get(timeout=60)
        voter.kill()
    return reply[4] == SIGNED


def grant_revocations(network):
    grants = {row["right"]: row["id"] for row in network.root.json("grants")}
    return [network.root.cli("revoke", "grant", grants[right], "--direct").stdout for right in ["manage", "register"]]


def test_voters_sign_once_and_a_new_epoch_mends_a_split_with_both_revocations(network):
    (one, other), now = grant_revocations(network), int(time.time() * 1000)
    assert not propose(network, network.voters[0], one, now + 60_000)
    for voter, revocation in zip(network.voters, [one, one, other, other], strict=True):
        assert propose(network, voter, revocation, now)
    assert not propose(network, network.voters[0], other, now)
    assert propose(network, network.voters[0], one, now)
    for voter in network.voters:
        voter.start(*network.options)
    eventually(lambda: network.status()["network"]["state"] == "split")
    network.root.cli("network", "epoch")
    eventually(lambda: network.status()["network"]["state"] == "ok")
    states = {row["right"]: row["state"] for row in network.root.json("grants")}
    assert states == {"connect": "active", "manage": "revoked", "register": "revoked"}
    network.member("bob")


def test_a_certified_entry_replaces_a_voters_own_but_not_its_revocation(network):
    loser = network.voters[0]
    assert propose(network, loser, grant_revocations(network)[0], int(time.time() * 1000))
    network.member("bob")
    loser.start(*network.options)
    eventually(lambda: network.status()["network"]["state"] == "ok" and loser.status()["height"] == 1)
    assert loser.status()["heldRevocations"] == 1
    network.voters[1].kill()
    network.member("carol")


def with_two_signatures(answers):
    """The newest answer, whose certificate follows a length of two bytes and ends with three signatures."""
    answer = answers[-1]
    end = 3 + (answer[1] & 127) + (answer[2] << 7)
    certificate, head = answer[3:end], -3 * SIGNATURE_BYTES - 1
    assert certificate[head] == 0x83
    certificate = certificate[:head] + b"\x82" + certificate[head + 1 : -SIGNATURE_BYTES]
    return bytes([ANSWER]) + varint(len(certificate)) + certificate + answer[end:]


@contextmanager
def lying_plane(plane, network, lie):
    """Runs a session whose warden talks to this test, which asks the real voters and then answers with `lie`."""
    board = network.board("--auto-accept")
    session = network.root.cli("request", "board").stdout.strip()
    listener, (ours, theirs) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    options = ["-F/dev/null", "-oUserKnownHostsFile=/dev/null", "-oStrictHostKeyChecking=no", "-oBatchMode=yes"]
    options += ["-i", network.root.home / "id_ed25519", "-p", listener.getsockname()[1], "HyperNetService@127.0.0.1"]
    client = board.popen(["ssh", "-T", *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    with listener, listener.accept()[0] as data, theirs:
        warden = board.popen([board.program, "ssh", "warden", f"lease {session}"], stdin=theirs, stdout=data)
    lying, answers, lies = threading.Event(), [], []

    def relay():
        url, headers = plane.url.replace("https", "wss") + "/api/ssh/member", {"authorization": f"Bearer {plane.token}"}
        with connect(url, ssl=trusting(), additional_headers=headers, proxy=None) as voters, suppress(OSError):
            requests = ours.makefile("rb")
            while request := requests.read(int.from_bytes(requests.read(4))):
                if request[0] == NOTICE:
                    continue
                voters.send(framed(b"\0" + request))
                reply = voters.recv()[5:]
                if request[0] == READ and reply[0] == ANSWER:
                    answers.append(reply)
                    if lying.is_set():
                        lies.append(lie(answers, len(lies)))
                        reply = lies[-1]
                ours.sendall(framed(reply))

    threading.Thread(target=relay, daemon=True).start()
    client.stdin.write(f'setsid sh -c "{STUBBORN}" </dev/null >/dev/null 2>&1 & echo up\n')
    assert client.stdout.readline() == "up\n"
    namespace = Namespace(warden.pid)
    namespace.watch_stubborn_child()
    lying.set()
    with ours:
        yield namespace, lies


LIES = {
    "replayed": lambda answers, told: answers[-2 - told],
    "one challenge old": lambda answers, _: answers[-2],
    "two signatures": lambda answers, _: with_two_signatures(answers),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_bad_result_extends_nothing(plane, network, lie):
    with lying_plane(plane, network, LIES[lie]) as (namespace, lies):
        assert namespace.dies_within(LEASE, boot_time())
        assert len(lies) > 1


def test_the_board_asks_again_after_a_bad_result(plane, network):
    with lying_plane(plane, network, lambda answers, told: answers[-1 if told % 2 else -2]) as (namespace, lies):
        assert namespace.outlives_a_lease()
        assert len(lies) > 1

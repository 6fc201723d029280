"""What ends a session, and what does not. Four voter processes, and a real SSH server."""

import os
import signal
import time

import pytest
from harness import eventually
from ssh_network import DROPBEAR, LEASE, SSHD, Network, Session, boot_time


@pytest.fixture
def network(plane):
    with Network(plane) as network:
        yield network


@pytest.fixture
def board(network):
    return network.board("--auto-accept")


@pytest.fixture
def session(network, board):
    return Session(network.root, board)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_one_voter_down_changes_nothing(network, session, fault):
    network.voters[0].process.send_signal(fault)
    assert session.outlives_a_lease()
    session.ask("exit 7")
    assert session.ending()[0] == 7
    eventually(lambda: not session.processes())
    assert network.root.works()


@pytest.mark.parametrize("server", [SSHD, DROPBEAR])
def test_two_voters_down_end_it(network, server):
    session = Session(network.root, network.board("--auto-accept", server=server))
    network.voters[0].kill()
    network.voters[1].kill()
    assert session.dies_within(LEASE, boot_time())
    assert session.was_cut("no quorum of voters renewed it")
    assert "no quorum: 2 of the four voters" in network.root.refusal("connect", "board")
    # The session is still accepted in the log, so the board must revoke it before it can accept the next.
    network.voters[0].start()
    network.wait_for_voters(3)
    assert network.root.works()


def test_a_frozen_plane_ends_it(plane, session):
    plane.process.send_signal(signal.SIGSTOP)
    assert session.dies_within(LEASE, boot_time())
    plane.process.send_signal(signal.SIGCONT)
    assert session.was_cut("the lease ran out")


def test_a_short_stall_does_not(plane, session):
    plane.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    plane.process.send_signal(signal.SIGCONT)
    assert session.outlives_a_lease()


def test_a_client_that_reads_nothing_does_not_starve_renewal(session):
    session.client.stdin.write("yes\n")
    assert session.outlives_a_lease()


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("session", "the session was revoked"),
        ("member", "a member is not admitted"),
        ("grant", "a grant is missing"),
        ("service", "the service was withdrawn"),
    ],
)
def test_revocation_ends_it(network, board, target, reason):
    bob = network.member("bob", "connect")
    session = Session(bob, board)
    (grant,) = [row["id"] for row in bob.json("grants") if row["memberName"] == "bob"]
    network.root.cli(
        "revoke", target, {"session": session.id[:8], "member": "bob", "grant": grant}.get(target, "board")
    )
    assert session.dies_within(LEASE, boot_time())
    assert session.was_cut(reason)


def test_withdrawal_by_the_operator_ends_it(network, session):
    network.root.cli("withdraw", "board")
    assert session.dies_within(LEASE, boot_time())
    assert session.was_cut("the service was withdrawn")
    assert "the service was withdrawn" in network.root.refusal("connect", "board")


def test_withdrawal_on_the_board_needs_no_plane(plane, network, board, session):
    plane.process.send_signal(signal.SIGSTOP)
    board.cli("ssh", "withdraw")
    # Sooner than any lease could run out.
    assert session.dies_within(2, boot_time())
    plane.process.send_signal(signal.SIGCONT)
    assert session.was_cut("withdrawn on the board")
    assert "no SSH consent" in network.root.refusal("connect", "board")


def test_expiry_ends_it(network, board):
    session = Session(network.root, board, "--seconds", "10")
    (row,) = network.root.json("sessions")
    expiry = boot_time() + row["expiresAt"] / 1000 - time.time()
    assert session.dies_within(0, expiry)
    assert session.last_alive() > expiry - 4
    assert session.was_cut("time is up")


def test_a_blocked_supervisor_still_ends_it(board, session):
    # The supervisor reads its consent in its loop, and opening a pipe that has no writer blocks for ever.
    os.mkfifo(board.home / "ssh/pipe")
    (board.home / "ssh/pipe").rename(board.home / "ssh/consent")
    # The warden's own kill must not be what ends it.
    os.kill(session.warden, signal.SIGSTOP)
    try:
        with open(f"/proc/{session.supervisor}/wchan") as waiting_in:
            eventually(lambda: os.pread(waiting_in.fileno(), 64, 0) in (b"wait_for_partner", b"fifo_open"), LEASE)
        assert session.dies_within(LEASE, boot_time())
        with open(f"/proc/{session.supervisor}/stat") as stat:
            assert os.waitstatus_to_exitcode(int(stat.read().split()[-1])) == 124
    finally:
        os.kill(session.warden, signal.SIGCONT)
    assert session.was_cut("the session ended")


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGTERM, signal.SIGALRM])
def test_a_signalled_supervisor_ends_it(session, fault):
    os.kill(session.supervisor, fault)
    assert session.dies_within(LEASE if fault == signal.SIGSTOP else 2, boot_time())
    assert session.was_cut("the session ended")


def test_the_agents_death_ends_it_and_needs_no_fence(plane, network, board, session):
    board.kill()
    assert session.dies_within(2, boot_time())
    assert session.was_cut("link was lost")
    plane.wait_for("board", "offline")
    board.start()
    plane.wait_for("board")
    assert network.root.works()


def test_the_members_death_ends_it(network, session):
    session.client.terminate()
    assert session.dies_within(LEASE, boot_time())
    assert session.ending()[0] == 1
    assert [row["state"] for row in network.root.json("sessions")] == ["revoked"]


def test_a_crash_after_the_claim_is_not_retried_until_fenced(network, board, session):
    os.kill(session.warden, signal.SIGKILL)
    assert session.dies_within(2, boot_time())
    session.ending()
    assert "needs a fence" in board.cli("ssh", "status").stdout
    assert "limpet ssh fence" in network.root.refusal("connect", "board")
    assert "not the operator's" in network.member("bob", "connect").refusal("fence", "board")
    assert "limpet ssh fence" in network.root.refusal("connect", "board")
    assert network.root.json("fence", "board") == {"fenced": session.id}
    assert network.root.json("fence", "board") == {"fenced": None}
    assert "already run" in network.root.refusal("connect", "board", "--session", session.id)
    assert network.root.works()


def test_renewals_write_nothing_to_flash(board, session):
    def files():
        return {path: path.stat().st_mtime_ns for path in board.home.rglob("*")}

    before, claimed = files(), (board.home / "ssh/requester").read_bytes()
    assert session.outlives_a_lease()
    assert files() == before
    session.ask("exit")
    eventually(lambda: (board.home / "ssh/requester").read_bytes() != claimed)

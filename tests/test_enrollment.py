"""Each way that enrolling goes wrong gives one line with the cause and the remedy, and loses nothing."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import free_port


def one_line(done, *words):
    (line,) = done.stderr.splitlines()
    assert all(word in line for word in words), line


def altered(text, at):
    return text[:at] + ("A" if text[at] != "A" else "B") + text[at + 1 :]


def unspent(plane):
    return [key["state"] for key in plane.json("key", "list")] == ["active"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda join: altered(join, -40), ["fingerprint", "copy the join string again"]),
        (lambda join: altered(join, -50), ["mistyped", "limpet key create"]),
        (lambda join: join[:-9], ["cut off", "limpet key create"]),
        (lambda join: join.replace(join.split(",")[1], f"pinned://127.0.0.1:{free_port()}"), ["cannot reach", "check"]),
    ],
    ids=["wrong pin", "mistyped key", "cut off", "unreachable plane"],
)
def test_a_spoilt_join_string_spends_nothing(plane, spoil, words):
    join, agent = plane.join(), plane.agent()
    one_line(agent.cli("enroll", spoil(join), status=1), *words)
    assert unspent(plane) and plane.json("nodes") == []
    agent.cli("enroll", join)


def test_a_typo_at_the_end_of_the_pin_is_mended_by_the_right_line(plane):
    join, agent = plane.join(), plane.agent()
    one_line(agent.cli("enroll", altered(join, -5), "--name", "board", status=1), "fingerprint")
    agent.cli("enroll", join, "--name", "board")
    agent.start()
    plane.wait_for("board")
    assert len(plane.json("nodes")) == 1


def test_a_pasted_line_may_carry_stray_space(plane):
    plane.agent().cli("enroll", f"  {plane.join()}\r\n", "--name", " my \t router ")
    assert plane.json("nodes")[0]["name"] == "my router"


def test_spent_expired_and_revoked_keys_each_say_so(plane):
    spent, expired, revoked = plane.join(), plane.join("--ttl", "1s"), plane.json("key", "create")
    plane.agent().cli("enroll", spent)
    plane.cli("key", "revoke", revoked["key"])
    time.sleep(1.1)
    for join, cause in [(spent, "already been used"), (expired, "expired"), (revoked["join"], "revoked")]:
        one_line(plane.agent().cli("enroll", join, status=1), cause, "limpet key create")


def test_a_key_has_a_single_winner(plane):
    join, agents = plane.join(), [plane.agent() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda agent: agent.cli("enroll", join, status=None).returncode, agents)
    assert sorted(statuses) == [0] + [1] * 7 and len(plane.json("nodes")) == 1


def test_a_taken_name_does_not_spend_the_key(plane, agent):
    join, second = plane.join(), plane.agent()
    one_line(second.cli("enroll", join, "--name", "BOARD", status=1), "already called", "--name")
    second.cli("enroll", join, "--name", "other")


def test_enrolling_twice_keeps_the_first_identity(plane, agent):
    before = agent.config()
    one_line(agent.cli("enroll", plane.join(), status=1), "already enrolled")
    assert agent.config() == before


def test_a_damaged_config_is_named_and_left_alone(plane, agent):
    agent.stop()
    path = agent.home / "config.json"
    whole = path.read_bytes()
    path.write_bytes(whole[:-40])
    for verb in ["run", "status"]:
        one_line(agent.cli(verb, status=1), str(path), "damaged", "restore")
    assert path.read_bytes() == whole[:-40]
    path.write_text(json.dumps(json.loads(whole), indent=2).replace("\n", "\r\n"))
    plane.wait_for("board", "offline")
    agent.start()
    plane.wait_for("board")


def test_a_corrupt_key_file_is_quarantined(plane):
    agent = plane.agent()
    agent.home.mkdir()
    (agent.home / "identity.json").write_text("{half")
    agent.cli("enroll", plane.join(), status=None)
    assert [path.read_text() for path in agent.home.glob("identity.json.corrupt-*")] == ["{half"]


def test_a_mistyped_or_offline_node_is_explained(plane, agent):
    one_line(plane.cli("exec", "baord", "--", "true", status=1), 'did you mean "board"')
    agent.kill()
    plane.wait_for("board", "offline")
    one_line(plane.cli("shell", "board", status=1), "offline")

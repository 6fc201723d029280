"""The peer itself: held to the reference's vectors, and shown to notice a side that breaks the rules."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import ROOT
from nacl import bindings as sodium
from peer import Node, Plane, crypto, frames, shapes
from peer.crypto import KeyPair, Opener, SessionKeys


def test_key_schedule_and_stream_match_the_vectors():
    ephemeral = KeyPair(*sodium.crypto_kx_seed_keypair(bytes(range(32))))
    plane = KeyPair(*sodium.crypto_kx_seed_keypair(bytes([1, *range(1, 32)])))
    assert ephemeral.public.hex() == "0e0216223f147143d32615a91189c288c1728cba3cc5f9f621b1026e03d83129"
    assert plane.text == "zANM_NZD59QZ_FNZQ_WvlCJNpjhsrl6I2vNBZ-nYTQo"
    keys = SessionKeys.of_node(ephemeral, plane.public)
    assert keys == SessionKeys.of_plane(plane, ephemeral.public)
    assert keys.to_node.hex() == "749519c68059bce69f7cfcc7b387a3de1a1e8237d110991323bf62870115731a"
    assert keys.to_plane.hex() == "62c8f4fa81800abd0577d99918d129b65deb789af8c8351f391feb0cbf238604"
    opener = Opener(keys.to_node)
    first = bytes(range(24)) + bytes.fromhex("606ae32ca58731e5fc2c3524e925f1d747468b7a3c961ce4e3f59a")
    assert opener.open(first) == b'{"t":"ok"}'
    assert opener.open(bytes.fromhex("3e00c9404ded62dc62a59699624aac11dab696664fca9c")) == b"second"
    assert frames.derived_socket("00000000-0000-4000-8000-000000000000") == "subshell-37965e58c97e"


@contextmanager
def linked(rekey=False):
    with Plane() as plane, Node() as node, ThreadPoolExecutor() as pool:
        node.enroll(plane.url, plane.setup_key, profile="limpet/1" if rekey else ...)
        accepted = pool.submit(plane.accept, rekey)
        node.connect()
        yield accepted.result(), node


@pytest.mark.parametrize("rekey", [False, True])
def test_the_two_roles_run_a_pane_together(rekey, tmp_path):
    with linked(rekey) as (link, _):
        launch = frames.launch("read word; echo got $word; exit 3", tmp_path)
        pane = launch["subshellId"]
        link.call("launch", **launch)
        link.call("tail_start", subshellId=pane, subId="t", fromByte=0)
        link.call("input", subshellId=pane, data="this\r")
        assert link.expect("exit")["exitCode"] == 3
        assert b"".join(crypto.unb64(event["data_b64"]) for event in link.pending("output")) == b"this\r\ngot this\r\n"


def test_the_node_notices_a_bad_envelope():
    with pytest.raises(AssertionError, match="node:other"), linked() as (link, node):
        link.post({"type": "ping"}, aud="node:other")
        node.wait_for("ping")


def test_the_plane_notices_a_misshapen_result():
    with linked() as (link, node):
        node.handlers["path_exists"] = lambda _: {"exists": 1}
        with pytest.raises(AssertionError, match="misshapen"):
            link.call("path_exists", path="/")


def test_null_is_not_absence():
    assert shapes.fits({}, {"a?": int})
    assert not shapes.fits({"a": None}, {"a?": int})
    assert not shapes.fits({}, {"a": (int, None)})


def test_the_conformance_table_names_tests_that_exist():
    files = list((ROOT / "tests").glob("test_*.py"))
    known = [file.stem for file in files] + re.findall(r"def (test_\w+)", "".join(map(Path.read_text, files)))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/conformance.md").read_text())
    assert named
    assert [name for name in named if not any(test.startswith(name) for test in known)] == []

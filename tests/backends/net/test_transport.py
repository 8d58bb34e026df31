"""Tests of the handshake, authentication and input validation of a deployed daemon."""

import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.backends.edge.node import SetPlan
from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.config import ClientConfig, read_config
from hwctl.backends.net.keys import read_key_pair
from hwctl.backends.net.protocol import messages
from tests.support import message_strategies
from tests.support.deployed_daemons import CLIENT_CONFIG_PATH, deploy_two_nodes

CLIENT_KEY_PATH = CLIENT_CONFIG_PATH.with_name("secret.key")


@pytest.fixture
def start_daemon():
    with deploy_two_nodes() as start_daemon:
        yield start_daemon


def connect_raw_socket(context, encrypted=True):
    """Return a plain DEALER socket connected to node "a". If `encrypted` is true, it uses the client's CURVE keys."""
    peer_config = read_config(CLIENT_CONFIG_PATH, ClientConfig).nodes["a"]
    key_pair = read_key_pair(CLIENT_KEY_PATH)
    socket = context.socket(zmq.DEALER)
    socket.linger = 0
    if encrypted:
        socket.curve_serverkey = peer_config.public_key.encode()
        socket.curve_publickey = key_pair.public.encode()
        socket.curve_secretkey = key_pair.secret.encode()
    socket.connect(f"tcp://{peer_config.address}")
    return socket


def test_handshake_with_version_mismatch_reports_both_versions(start_daemon, monkeypatch):
    start_daemon("a")
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 77)
    with pytest.raises(hwctl.NodeLost, match=r'node "a" at .* uses protocol version \d, but the local version is 77'):
        hwctl.Client(CLIENT_CONFIG_PATH)


def test_client_with_missing_unknown_or_revoked_key_reports_cause(start_daemon):
    revoked_config_path = shutil.copytree(CLIENT_CONFIG_PATH.parent, Path("revoked")) / CLIENT_CONFIG_PATH.name
    CLIENT_KEY_PATH.unlink()
    with pytest.raises(hwctl.InputError, match=r"secret\.key: No such file"):
        hwctl.Client(CLIENT_CONFIG_PATH)

    hwctl.deploy("rig.toml")
    start_daemon("a")
    hwctl.Client(CLIENT_CONFIG_PATH).close()

    _, unknown_secret_key = zmq.curve_keypair()
    CLIENT_KEY_PATH.write_bytes(unknown_secret_key)
    for config_path in (revoked_config_path, CLIENT_CONFIG_PATH):
        with pytest.raises(hwctl.NodeLost, match="refused our key"):
            hwctl.Client(config_path)


def test_client_with_wrong_server_key_reports_key_instead_of_timeout(start_daemon):
    start_daemon("a")
    correct_key = read_config(CLIENT_CONFIG_PATH, ClientConfig).nodes["a"].public_key
    wrong_key, _ = zmq.curve_keypair()
    CLIENT_CONFIG_PATH.write_text(CLIENT_CONFIG_PATH.read_text().replace(correct_key, wrong_key.decode()))
    with pytest.raises(hwctl.NodeLost, match="public key configured for it may be wrong"):
        hwctl.Client(CLIENT_CONFIG_PATH)


def test_command_with_client_key_is_rejected(start_daemon):
    start_daemon("a")
    with closing(ClientIoThread.from_config(CLIENT_CONFIG_PATH)) as io_thread:
        io_thread.wait_for_nodes(["a"], 30)
        error = io_thread.send_command("a", SetPlan({}, 1, 60)).exception(30)
    assert "not authorised to send commands" in str(error)


def test_daemon_responds_only_to_encrypted_messages(start_daemon):
    start_daemon("a")
    with (
        zmq.Context() as context,
        connect_raw_socket(context, encrypted=False) as unencrypted_socket,
        connect_raw_socket(context) as encrypted_socket,
    ):
        for socket in (unencrypted_socket, encrypted_socket):
            with suppress(zmq.Again):
                socket.send(messages.encode_handshake(), zmq.NOBLOCK)
        assert encrypted_socket.poll(30_000) == zmq.POLLIN
        assert unencrypted_socket.poll(300) == 0


def test_daemon_keeps_serving_after_malformed_and_oversized_messages(start_daemon):
    daemon = start_daemon("a")
    deeply_nested_array = b"\x91" * 100_000
    frame_strategy = st.just(deeply_nested_array) | st.binary() | message_strategies.frames

    @given(st.lists(st.lists(frame_strategy, min_size=1, max_size=2), max_size=3), st.booleans())
    def check_daemon_responds(multipart_messages, send_oversized_frame):
        with connect_raw_socket(context) as socket:
            socket.send(messages.encode_handshake())
            socket.recv()
            for message_frames in multipart_messages:
                socket.send_multipart(message_frames)
            # The oversized frame goes last and alone: libzmq aborts a sender that is cut off in a multipart message.
            if send_oversized_frame:
                socket.send(bytes(messages.MAX_FRAME_BYTES + 1))
            else:
                socket.send(messages.encode((1, [messages.Ping()])))
            socket.poll(20)
        assert client.submit("echo", 1, retries=0).result(30) == 1

    with zmq.Context() as context, hwctl.Client(CLIENT_CONFIG_PATH) as client:
        check_daemon_responds()
    assert daemon.poll() is None

"""Credentials and TLS between a replica and one NATS server."""

import pytest
import trustme

import amserve
from tests.support.cluster import NatsNode, build_durability_flags
from tests.support.server import Server


def test_password_and_mutual_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    settings = f"""
        authorization {{ user: amserve, password: "open sesame" }}
        tls {{ cert_file: "{pem}", key_file: "{pem}", ca_file: "{ca}", verify: true }}"""
    with NatsNode(tmp_path, "alone", settings) as node:
        flags = ["--nats", node.url, "--nats-user", "amserve", *build_durability_flags([node])]
        flags += ["--nats-tls-ca", ca, "--nats-tls-cert", pem, "--nats-tls-key", pem]
        with Server(None, *flags, env={"AMSERVE_NATS_PASSWORD": "open sesame"}) as server:
            with amserve.connect(server.address) as db:
                db.create("c", kind="total", key_dim=2).store([1, 2], ids="a")
            assert server.stop() == 0
            with amserve.connect(server.start().address) as db:
                assert db["c"].recall([1, 2]).ids == "a"
        with pytest.raises(RuntimeError, match="Authorization") as raised:
            Server(None, *flags, "--nats-password", "wrong guess").start()
    assert "guess" not in str(raised.value)
    assert not [line for line in server.log if "sesame" in line or "Traceback" in line]

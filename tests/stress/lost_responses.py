"""Idempotency: when a response is lost, the client's retry must not apply the write again."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from amserve.api import messages
from amserve.client.backup import write_backup
from tests.stress import Metrics
from tests.stress.workload import CASES, build_setup_requests, generate_any_write
from tests.support.connections import open_connection, run_restartable_server
from tests.support.proxy import ResponseDroppingProxy
from tests.support.reference_model import ReferenceModel


def run_retry_test(drop_count: int, restart_count: int) -> Metrics:
    """Drop `drop_count` responses; after `restart_count` of them, kill and restart the server."""
    rng, model, names = np.random.default_rng(0), ReferenceModel(), list(CASES)
    restart_indices = set(rng.choice(drop_count // 2, restart_count, replace=False).tolist())

    def send_write(request: messages.MutationRequest, **options: Any) -> None:
        proxy.pending_drops = 1 + (rng.random() < 0.1)
        model.send_request(client, request, **options)
        assert not model.unacknowledged and not proxy.pending_drops

    def restart_if_scheduled() -> None:
        if proxy.drop_count - 1 in restart_indices:
            server.kill()
            server.start()

    with (
        tempfile.TemporaryDirectory() as directory,
        run_restartable_server(Path(directory, "data")) as server,
        ResponseDroppingProxy(server.address) as proxy,
        open_connection(proxy.address, retry_for=600) as client,
    ):
        proxy.on_drop = restart_if_scheduled
        for name in CASES:
            for request in build_setup_requests(name):
                send_write(request)
        while proxy.drop_count < drop_count:
            name = names[rng.integers(len(names))]
            if rng.random() < 0.03:
                client.snapshot(name, snapshot := Path(directory, str(proxy.drop_count)), True)
                send_write(messages.RestoreRequest(name, replace=True), snapshot=snapshot)
            elif rng.random() < 0.1:
                send_write(messages.SetAliasRequest("alias", name))
                send_write(generate_any_write(rng, name), alias="alias")
            else:
                send_write(generate_any_write(rng, name))
        send_write(messages.SetAliasRequest("alias", name))
        model.verify(client)
        proxy.pending_drops = 2
        write_backup(client, Path(directory, "backup"))
        model.verify_backup(Path(directory, "backup"))
        for request in (messages.DropAliasRequest("alias"), messages.DropRequest(name)):
            proxy.pending_drops = 1
            client.execute(request)
        listing = client.execute(messages.ListChannelsRequest(""))
        assert name not in listing.names and not listing.aliases
    return {"responses dropped": proxy.drop_count, "writes": len(model.acknowledged)}

"""Use an `amserve-client` installation against a server: `check_client.py SERVER_COMMAND...`."""

import asyncio
import importlib.util
import json
import subprocess
import sys

import amserve
import amserve.aio


def assert_suggests_install(operation, distribution):
    try:
        operation()
    except Exception as error:
        assert distribution in str(error) and "install" in str(error), error
    else:
        raise AssertionError(f"the call worked without {distribution}")


async def recall_async(address):
    async with await amserve.aio.connect(address) as db:
        return await db["c"].recall([0, 1])


def main(server_command):
    assert importlib.util.find_spec("amserve.kernels") is None
    assert amserve.__version__
    assert_suggests_install(amserve.open, "amserve")
    flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--metrics", "off"]
    command = [*server_command, "serve", "--in-memory", "--log-format", "json", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            events = (json.loads(line) for line in server.stderr if line.startswith("{"))
            serving = next(event for event in events if event["event"] == "serving")
            address = f"http://{serving['http']}"
            with amserve.connect(address) as db:
                channel = db.create("c", "sparse", key_dim=2)
                channel.store([[1, 0], [0, 1]], ids=["x", "y"])
                assert channel.recall([1, 0]).ids == "x"
            assert asyncio.run(recall_async(address)).ids == "y"
            assert not {"grpc", "numba", "scipy", "pyarrow"} & sys.modules.keys()
            if importlib.util.find_spec("grpc") is None:
                assert_suggests_install(lambda: amserve.connect(serving["address"]), "grpc")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1:])

"""The addresses on which a job's own processes listen."""

import ipaddress
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from seqtrain.config.devices import DistributedOptions
from seqtrain.config.parser import parse
from seqtrain.errors import RunError
from seqtrain.launch.interfaces import interface_for
from seqtrain.launch.placement import Placement, place
from seqtrain.launch.rendezvous import Address, serve
from seqtrain.launch.start import run_native
from tests.launch.forks import Fork, job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

NAME = "127.1"
"""This is a name to seqtrain, which the resolver turns into 127.0.0.1 without asking a server."""


def listeners(pid="self"):
    """Return the address and port of each listening socket that this process holds."""
    own, found = set(), []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            own.add(os.readlink(descriptor))
    for table in Path("/proc/self/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in own:
                host, port = fields[1].split(":")
                words = [int(host[i : i + 8], 16) for i in range(0, len(host), 8)]
                packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                found.append((str(ipaddress.ip_address(packed)), int(port, 16)))
    return found


def print_listeners(backend):
    """The parent of a worker that the command started is the supervisor."""
    found = listeners() + listeners(os.getppid())
    os.write(1, f"listening {json.dumps(found)}\n".encode())
    backend.group.gather(None)


def join_and_print_listeners(words):
    run_native(print_listeners, parse(DistributedOptions, ["--cpu", *words], "train"))


def hosts_in(output):
    lines = [line.split(" ", 1)[1] for line in output.splitlines() if line.startswith("listening")]
    return [host for host, _ in {tuple(entry) for line in lines for entry in json.loads(line)}]


@pytest.mark.parametrize(("host", "expected"), [(NAME, "127.0.0.1"), ("127.0.0.2", "127.0.0.2")])
def test_s68_the_store_listens_on_the_named_address_alone(host, expected):
    store = serve(Address(host))
    assert [host for host, port in listeners() if port == store.port] == [expected]


@pytest.mark.slow
def test_s68_workers_that_meet_at_a_name_for_loopback_listen_nowhere_else(tmp_path):
    def by_name(rank, size, port):
        place = ["--distributed-world-size", size, "--distributed-rank", rank]
        return [*place, "--distributed-init-method", f"tcp://{NAME}:{port}"], {}

    with job(tmp_path, join_and_print_listeners, placed=by_name, size=2) as forks:
        output = "".join(fork.output(0) for fork in forks)
    assert hosts_in(output) == ["127.0.0.1"] * 3  # the store, and gloo in each worker
    assert "no other host can join" in output


@pytest.mark.slow
def test_s68_a_job_of_one_host_listens_on_loopback_alone(tmp_path):
    with Fork(tmp_path / "out", join_and_print_listeners, ["--distributed-world-size", 2]) as fork:
        assert hosts_in(fork.output(0)) == ["127.0.0.1"] * 4  # also the supervisor's store


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_s68_gradients_of_one_host_use_loopback_whatever_the_stores_address(transport):
    placement = Placement(2, range(1), Address("first", 29500), local_size=2)
    assert interface_for(placement, transport) == "lo"


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": f"{NAME},b"},
        {"RANK": 0, "WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2, "MASTER_ADDR": NAME},
    ],
)
def test_other_hosts_can_join_a_host_whose_own_name_means_loopback(environment, monkeypatch):
    environment |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_JOB_ID": 1, "MASTER_PORT": 29500}
    placement = place(DistributedOptions(), {k: str(v) for k, v in environment.items()}, gpus=0)
    assert interface_for(placement, "nccl") is None
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=OSError("not opened")))
    with pytest.raises(RunError):
        serve(placement.address)
    assert socket.create_server.call_args.args == (("", 29500),)

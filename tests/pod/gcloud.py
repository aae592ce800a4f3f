"""A stand-in for `gcloud compute tpus`, whose hosts are folders under $POD.

Its flags, answers and refusals follow the source of gcloud's `tpu-vm` and `queued-resources`
commands. Files under $POD steer it:

    state        the node's state; without this file the node does not exist, and with
                 UNAVAILABLE the API does not answer
    hosts        how many hosts it has, if not 2
    networks     how many networks it has, if more than 1
    queue        the name of a queued resource for the node, and its state
    timeline     what happens next: each `tpu-vm describe` takes a line, with the new states of the
                 node and of the request "pod", or "-" for none
    provisioning the timeline that `queued-resources create` starts
    queue-error  what `queued-resources` fails with
    other-keys   an ssh-agent runs, and lacks gcloud's key
    drop-N       host N's next session drops in the job's second line; if the file says "retry", the
                 command is then repeated, as gcloud does by itself
    unreachable  no session gets through; with -N, none to host N
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

POD = Path(os.environ["POD"])
PLACES = {
    "tpu-vm": {"describe": 1, "ssh": 1, "scp": "+"},
    "queued-resources": {"describe": 1, "list": 0, "create": 1, "delete": 1},
}
DELETABLE = ("ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED")


class Refusal(Exception):
    pass


def setting(name, default=""):
    try:
        return (POD / name).read_text().strip()
    except FileNotFoundError:
        return default


def parse(group, verb, words, alpha):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if PLACES[group][verb]:
        parser.add_argument("places", nargs=PLACES[group][verb])
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--format", choices=["json"])
    parser.add_argument("--quiet", action="store_true")
    if verb in ("ssh", "scp"):
        parser.add_argument("--worker", default="0")
        route = parser.add_mutually_exclusive_group()
        route.add_argument("--internal-ip", action="store_true")
        if alpha:
            route.add_argument("--tunnel-through-iap", action="store_true")
    if verb == "delete":
        parser.add_argument("--force", action="store_true")
    if verb == "ssh":
        parser.add_argument("--command", required=True)
        parser.add_argument("--ssh-flag", action="append")
    return parser.parse_args(words)


def home(host):
    folder = POD / f"host{host}"
    folder.mkdir(exist_ok=True)
    return folder


def ssh(host, command):
    print(f"SSH: Attempting to connect to worker {host}...", file=sys.stderr)
    if (POD / "unreachable").exists() or (POD / f"unreachable-{host}").exists():
        print("ssh: connect to host: Connection timed out", file=sys.stderr)
        return 255
    drop = POD / f"drop-{host}"
    session = subprocess.Popen(
        ["sh", "-c", command],
        cwd=home(host),
        env={**os.environ, "HOME": str(home(host)), "HOST": str(host)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    for count, line in enumerate(session.stdout):
        dropping = count == 2 and drop.exists()
        retries = dropping and drop.read_text() == "retry"
        os.write(1, line[:-3] if dropping else line)
        if dropping:
            os.killpg(session.pid, signal.SIGHUP)
            session.wait()
            drop.unlink()
            return ssh(host, command) if retries else 255
    return session.wait()


def set_states(node, request):
    (POD / "state").write_text(node.strip("-"))
    (POD / "queue").write_text("" if request == "-" else f"pod {request}")


def advance_timeline():
    if steps := setting("timeline").splitlines():
        (POD / "timeline").write_text("\n".join(steps[1:]))
        set_states(*steps[0].split())


def change_request(verb, flags):
    state = setting("queue").rpartition(" ")[2]
    if verb == "create":
        if state or setting("state"):
            raise Refusal("ALREADY_EXISTS: Resource already exists")
        set_states("-", "WAITING_FOR_RESOURCES")
        (POD / "timeline").write_text(setting("provisioning", "READY ACTIVE"))
    elif not state:
        raise Refusal("NOT_FOUND: Resource was not found")
    elif state in DELETABLE or (state == "ACTIVE" and flags.force):
        set_states("-", "-")
    else:
        raise Refusal(f"DeleteQueuedResource is not supported when state is {state}")


def queued_resources(verb, flags):
    if error := setting("queue-error"):
        raise Refusal(error)
    if verb in ("create", "delete"):
        change_request(verb, flags)
        return
    requests = {"another": ("WAITING_FOR_RESOURCES", "another-pod")}
    if queue := setting("queue").split():
        requests[queue[0]] = (queue[1], "pod")
    described = {
        name: {
            "name": f"projects/p/locations/z/queuedResources/{name}",
            "state": {"state": state},
            "tpu": {"nodeSpec": [{"nodeId": node, "parent": "projects/p/locations/z"}]},
        }
        for name, (state, node) in requests.items()
    }
    if verb == "describe" and flags.places[0] not in described:
        raise Refusal("NOT_FOUND: Resource was not found")
    print(json.dumps(list(described.values()) if verb == "list" else described[flags.places[0]]))


def tpu_vm(verb, flags):
    if verb == "describe":
        advance_timeline()
    state, count, networks = setting("state"), int(setting("hosts", 2)), int(setting("networks", 0))
    if not state:
        raise Refusal("NOT_FOUND: Resource was not found")
    if state == "UNAVAILABLE":
        raise Refusal("UNAVAILABLE: The service is currently unavailable")
    if verb == "describe":
        assert "@" not in flags.places[0]
        node = {"state": state, "networkEndpoints": [{"port": 8470}] * count * (networks or 1)}
        if queue := setting("queue").split():
            node["queuedResource"] = f"projects/p/locations/z/queuedResources/{queue[0]}"
        print(json.dumps(node | ({"networkConfigs": [{}] * networks} if networks else {})))
        return 0
    if state in ("PREEMPTED", "TERMINATED", "STOPPED", "STOPPING", "DELETING", "HIDDEN"):
        raise Refusal(f'This TPU has terminal state "{state}"')
    hosts = range(count) if flags.worker == "all" else list(map(int, flags.worker.split(",")))
    if max(hosts) >= count:
        raise Refusal(f"Invalid value for [--worker]: worker index {max(hosts)} is too large")
    if verb == "scp":
        assert flags.places[-1].endswith(":")
        if len(hosts) > 1 and (POD / "other-keys").exists():
            raise Refusal('SSH Key is not present in the SSH agent. Please run "ssh-add KEY"')
        for host in hosts:
            for file in flags.places[:-1]:
                shutil.copy(file, home(host))
        return 0
    # Of several workers, gcloud keeps only the statuses of those numbered below their count.
    statuses = {host: ssh(host, flags.command) for host in hosts}
    return max(s if len(hosts) == 1 or host < len(hosts) else 0 for host, s in statuses.items())


def main(words):
    with (POD / "calls").open("a") as calls:
        print(json.dumps(words), file=calls)
    alpha = words[0] == "alpha"
    compute, tpus, group, verb, *rest = words[alpha:]
    assert (compute, tpus) == ("compute", "tpus")
    flags = parse(group, verb, rest, alpha)
    try:
        return (tpu_vm if group == "tpu-vm" else queued_resources)(verb, flags)
    except Refusal as refusal:
        return f"ERROR: (gcloud.compute.tpus.{group}.{verb}) {refusal}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

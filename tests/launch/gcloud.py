"""A stand-in for `gcloud compute tpus tpu-vm`, whose hosts are folders under $POD.

It accepts only flags of gcloud's reference. Files under $POD steer it:

    state        the pod's state; without this file the pod does not exist
    drop-N       host N's next session drops in the job's second line; if the file says "retry", the
                 command is then repeated, as gcloud does by itself
    unreachable  no session gets through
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
HOSTS = 2


def parse(words):
    alpha = words[0] == "alpha"
    assert words[alpha : alpha + 3] == ["compute", "tpus", "tpu-vm"]
    verb = words[alpha + 3]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("places", nargs={"describe": 1, "ssh": 1, "scp": 2}[verb])
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--format")
    parser.add_argument("--quiet", action="store_true")
    if verb != "describe":
        parser.add_argument("--worker", default="0")
        parser.add_argument("--internal-ip", action="store_true")
        if alpha:
            parser.add_argument("--tunnel-through-iap", action="store_true")
    if verb == "ssh":
        parser.add_argument("--command", required=True)
        parser.add_argument("--ssh-flag", action="append")
    return verb, parser.parse_args(words[alpha + 4 :])


def home(host):
    folder = POD / f"host{host}"
    folder.mkdir(exist_ok=True)
    return folder


def ssh(host, command):
    print(f"SSH: Attempting to connect to worker {host}...", file=sys.stderr)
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


def main():
    with (POD / "calls").open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    verb, flags = parse(sys.argv[1:])
    if not (POD / "state").exists():
        return "ERROR: (gcloud.compute.tpus.tpu-vm.describe) NOT_FOUND: Resource was not found"
    state = (POD / "state").read_text().strip()
    if verb == "describe":
        assert flags.format == "json" and "@" not in flags.places[0]
        print(json.dumps({"state": state, "networkEndpoints": [{"port": 8470}] * HOSTS}))
        return 0
    if state != "READY":
        return f"ERROR: This TPU has terminal state {state}"
    hosts = range(HOSTS) if flags.worker == "all" else flags.worker.split(",")
    if verb == "scp":
        assert flags.places[1].endswith(":")
        for host in hosts:
            shutil.copy(flags.places[0], home(host))
        return 0
    if (POD / "unreachable").exists():
        print("ssh: connect to host: Connection timed out", file=sys.stderr)
        return 255
    return max(ssh(host, flags.command) for host in hosts)


if __name__ == "__main__":
    sys.exit(main())

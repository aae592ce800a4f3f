"""Keeps a job's secrets out of the list of processes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_ARGUMENTS_ADDRESS_FIELD = 45  # This is arg_start in /proc/PID/stat, counted from after the name.


def hide_from_process_list(variables: Mapping[str, str]) -> None:
    """Overwrite each NAME=VALUE's value in the command line that `ps` shows, on Linux."""
    with suppress(OSError):
        line = Path("/proc/self/cmdline").read_bytes()
        for name, value in variables.items():
            start, secret = os.fsencode(f"{name}="), os.fsencode(value)
            line = line.replace(start + secret + b"\0", start + b"*" * len(secret) + b"\0")
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(int(fields[_ARGUMENTS_ADDRESS_FIELD]))
            memory.write(line)

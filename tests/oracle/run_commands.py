"""Run by fairseq's interpreter: each [output file, command, words...] of a JSON list on stdin.

Each runs in a fork, which costs no second import and shares none of fairseq's global state.
"""

import gc
import json
import multiprocessing
import os
import sys

import torch._dynamo  # noqa: F401  The optimisers would import it in every fork.
from fairseq_cli import generate, interactive, train

COMMANDS = {"train": train, "generate": generate, "interactive": interactive}


def run(output, command, *words):
    gc.disable()  # Hydra makes a million objects for each command line.
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())
    sys.argv = [f"fairseq-{command}", *words]
    COMMANDS[command].cli_main()


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        child = multiprocessing.get_context("fork").Process(target=run, args=job)
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"fairseq failed on: {job}")

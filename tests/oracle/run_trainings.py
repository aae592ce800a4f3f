"""Run by fairseq's interpreter: `fairseq-train` for each command line in a JSON list on stdin.

Each runs in a fork, which costs no second import and shares none of fairseq's global state.
"""

import gc
import json
import multiprocessing
import sys

import torch
import torch._dynamo  # The optimisers would import it in every fork.
from fairseq.optim.adafactor import FairseqAdafactor
from fairseq_cli import train


def let_adafactor_set_its_rate():
    """It refuses a rate beside --relative-step, and fairseq's flags always give it one."""
    config = FairseqAdafactor.optimizer_config.fget
    FairseqAdafactor.optimizer_config = property(lambda self: {**config(self), "lr": None})


def run(words):
    gc.disable()  # Hydra makes a million objects for each command line.
    sys.argv = ["fairseq-train", *words]
    torch.cuda.current_device = lambda: None  # --fp16 asks for it; the CPU's index is None.
    if "--relative-step" in words:
        let_adafactor_set_its_rate()
    train.cli_main()


if __name__ == "__main__":
    for command_line in json.load(sys.stdin):
        child = multiprocessing.get_context("fork").Process(target=run, args=[command_line])
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"fairseq failed on: {command_line}")

"""Run by fairseq's interpreter: each [output file, command, words...] of a JSON list on stdin.

Each runs in a fork, which costs no second import and shares none of fairseq's global state.
"""

import copy
import gc
import json
import multiprocessing
import os
import sys

import torch
import torch._dynamo  # The optimisers would import it in every fork.
from fairseq.optim.adafactor import FairseqAdafactor
from fairseq_cli import generate, interactive, train
from omegaconf import DictConfig, ListConfig, ValueNode

COMMANDS = {"train": train, "generate": generate, "interactive": interactive}


def copy_without_parent(node, memo):
    """omegaconf 2.0 copies the whole tree for each node, which is most of a tiny job's time."""
    twin = object.__new__(type(node))
    fields = vars(twin)
    fields.update(vars(node), _metadata=copy.copy(node._metadata))
    twin._metadata.flags = dict(node._metadata.flags)
    if "_content" in fields:
        fields["_content"] = copy.deepcopy(fields["_content"], memo)
        twin._re_parent()
    return twin


def let_adafactor_set_its_rate():
    """It refuses a rate beside --relative-step, and fairseq's flags always give it one."""
    config = FairseqAdafactor.optimizer_config.fget
    FairseqAdafactor.optimizer_config = property(lambda self: {**config(self), "lr": None})


def run(output, command, *words):
    gc.disable()  # Hydra makes a million objects for each command line.
    for kind in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        kind.__deepcopy__ = copy_without_parent
    torch.cuda.current_device = lambda: None  # --fp16 asks for it; the CPU's index is None.
    if "--relative-step" in words:
        let_adafactor_set_its_rate()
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

#!/usr/bin/env python3
"""`seqtrain train`, always on XLA devices."""

import sys

from seqtrain.cli.interrupts import exiting_at_ctrl_c

with exiting_at_ctrl_c():
    from seqtrain.cli.train import cli_main

if __name__ == "__main__":
    cli_main([*sys.argv[1:], "--tpu", "--no-use-gpu"])

#!/usr/bin/env python3
"""The same as `seqtrain train`."""

from seqtrain.cli.interrupts import exiting_at_ctrl_c

with exiting_at_ctrl_c():
    from seqtrain.cli.train import cli_main, main_gpu, main_tpu, parse_args

__all__ = ["cli_main", "main_gpu", "main_tpu", "parse_args"]

if __name__ == "__main__":
    cli_main()

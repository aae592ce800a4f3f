"""The `seqtrain` command, and `python -m seqtrain`."""

import sys

from seqtrain.cli.interrupts import exiting_at_ctrl_c


def console_main() -> None:
    with exiting_at_ctrl_c():
        from seqtrain.cli.main import main

        sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    console_main()

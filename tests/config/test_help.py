"""-h, which is the short form of --help."""

import inspect
import shlex

import pytest

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.parity import split_flags
from seqtrain.config.parser import parse
from seqtrain.config.pod import parse_pod_settings
from seqtrain.config.sources import parse_train_settings
from tests.support.commands import seqtrain


@pytest.mark.parametrize("command", COMMANDS)
def test_it_fits_on_a_screen_with_examples_that_help_has_too(command):
    lines = seqtrain(command, "-h").out.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) < 80  # The prompt takes the last line.
    examples = [line for line in lines if line.startswith(f"  seqtrain {command}")]
    assert examples and set(examples) < set(seqtrain(command, "--help").out.splitlines())
    assert lines[-1].startswith("  ") and any("--help" in line for line in lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_are_valid_commands(command):
    settings = COMMANDS[command].settings
    for example in inspect.cleandoc(settings.examples).replace("\\\n", " ").splitlines():
        words = shlex.split(example, comments=True)
        name, *flags = words[words.index("seqtrain") + 1 :]
        assert name == command
        if command == "check":
            flags, training = split_flags(flags)
            parse_train_settings(training)
        own = {"train": parse_train_settings, "pod": parse_pod_settings}.get(command)
        assert own(flags) if own else parse(settings, flags, command)

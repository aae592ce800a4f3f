"""Each flag of fairseq's commands is one of ours, or is refused with what to do instead."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from seqtrain.config import parser
from seqtrain.config.unsupported import HOME_COMMANDS, LACKING
from seqtrain.errors import InputError
from tests.support.fairseq import fairseq_python, needs_fairseq

COMMANDS = ["preprocess", "train", "validate", "generate", "interactive", "score"]


def our_parser(command):
    return parser.make_parser(import_module(f"seqtrain.cli.{command}").Settings, command)


@pytest.fixture(scope="module")
def offered():
    return json.loads(fairseq_python(Path(__file__).with_name("list_flags.py")).splitlines()[-1])


@needs_fairseq
@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_taken_in_fairseqs_form_or_refused_by_name(offered, command):
    ours = our_parser(command)
    assert len(offered[command]) > 10
    unknown, other_form = [], []
    for flag, takes_value in offered[command].items():
        flag = flag.replace("_", "-")
        if action := ours._option_string_actions.get(flag):
            if action.nargs != "?" and takes_value != (action.nargs != 0):
                other_form.append(flag)
            continue
        with pytest.raises(InputError) as refusal:
            parser._refuse_unknown_flags(ours, [flag], command)
        if not refusal.value.problem.startswith(f"{flag} is a fairseq flag"):
            unknown.append(flag)
    assert not unknown and not other_form


def test_the_advice_is_true_of_our_own_flags():
    known = {command: set(our_parser(command)._option_string_actions) for command in COMMANDS}
    anywhere = set().union(*known.values())
    assert not anywhere & set(LACKING)
    assert not [flag for flag, command in HOME_COMMANDS.items() if flag not in known[command]]
    advised = {w.strip(".,;)") for text in LACKING.values() for w in text.split() if w[:2] == "--"}
    assert advised - anywhere == {"--format"}  # export's

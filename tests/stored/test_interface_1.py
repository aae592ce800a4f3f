"""The flags and the Python interface of seqtrain 0.1, which every later version must keep.

version_1/flags.jsonl has a line for each flag: its spellings, its default, and the value that
some words gave. Never write it again.
"""

import copy
import dataclasses
import inspect
import json
import pickle

import pytest

import seqtrain
import train
from seqtrain.cli.commands import COMMANDS
from seqtrain.config.declarations import REQUIRED, declarations
from seqtrain.config.parser import parse_given
from tests.stored.test_version_1 import CHECKPOINT, EXPECTED, STORED
from tests.support.commands import curve

REMOVED = {"compilation_cache"}
"""CHANGELOG.md has the upgrade step for each."""
ROWS = map(json.loads, (STORED / "flags.jsonl").read_text().splitlines())
FLAGS = [row for row in ROWS if row["name"] not in REMOVED]


@pytest.mark.parametrize("command", sorted({name for row in FLAGS for name in row["commands"]}))
def test_every_flag_parses_as_it_did_and_has_its_default(command):
    settings = COMMANDS[command].settings
    declared = {declaration.name: declaration for declaration in declarations(settings)}
    for row in (row for row in FLAGS if command in row["commands"]):
        name = row["name"]
        assert declared[name].default == row.get("default", REQUIRED), name
        for choice in row.get("choices", []):
            declared[name].check_range(choice)
        for flag in row["flags"]:
            for spelling in (flag, flag[:2] + flag[2:].replace("-", "_")):
                found = parse_given(settings, [spelling, *row["words"]], command)
                assert found == {name: row["value"]}
            if "bare" in row:
                assert parse_given(settings, [flag], command) == {name: row["bare"]}
        if "off" in row:
            assert parse_given(settings, [row["off"]], command) == {name: False}


def test_parse_args_returns_one_flat_object_with_the_defaults():
    args = seqtrain.parse_args(["bin"])
    expected = {row["name"]: row["default"] for row in FLAGS if "train" in row["commands"]}
    assert {name: getattr(args, name) for name in expected} == {**expected, "data": "bin"}
    assert vars(args).keys() >= expected.keys() and args.to_dict().keys() >= expected.keys()
    assert copy.deepcopy(args) == pickle.loads(pickle.dumps(args)) == args


def test_parse_args_shows_what_an_architecture_sets():
    args = seqtrain.parse_args(argv=["bin", "--arch", "transformer_tiny", "--num_cores", "8"])
    assert args.encoder_embed_dim == 64 and args.wants_xla


def test_a_program_trains_with_attributes_that_it_sets(tmp_path):
    args = seqtrain.parse_args([str(STORED / "data"), "--config", str(STORED / "run/config.toml")])
    args.max_update = 3
    seqtrain.main_gpu(args=dataclasses.replace(args, save_dir=str(tmp_path)))
    assert curve(tmp_path) == pytest.approx(curve(STORED / "run")[:3], abs=1e-4)


def test_a_program_translates():
    translator = seqtrain.load(path=CHECKPOINT, cpu=True, beam=5, nbest=2)
    sources, targets = map(list, zip(*EXPECTED["translations"].items(), strict=True))
    assert isinstance(translator, seqtrain.Translator)
    assert (translator.source_lang, translator.target_lang) == ("src", "tgt")
    assert translator.translate(lines=sources) == targets
    best, second = next(translator.nbest(lines=sources))
    assert best.text == targets[0] and 0 > best.score >= second.score


def test_the_functions_keep_their_parameters():
    for name, parameter in (
        ("parse_args", "argv"),
        ("cli_main", "argv"),
        ("main_gpu", "args"),
        ("main_tpu", "args"),
    ):
        assert name in seqtrain.__all__ and getattr(train, name) is getattr(seqtrain, name)
        inspect.signature(getattr(seqtrain, name)).bind(**{parameter: None})


def test_the_errors_keep_their_fields_and_statuses():
    statuses = {"SeqtrainError": 1, "InputError": 2, "GateError": 3, "RunError": 4}
    for name, status in statuses.items():
        error = getattr(seqtrain, name)(problem="wrong.", remedy="Mend it.", path="a.txt", line=7)
        assert isinstance(error, seqtrain.SeqtrainError) and error.exit_status == status
        assert str(error) == "a.txt, line 7: wrong.\nMend it."
        assert (error.problem, error.remedy, error.path, error.line) == error.args
    stop = seqtrain.Interrupted(signal_number=15, remedy="")
    assert isinstance(stop, seqtrain.SeqtrainError)
    assert (stop.signal_number, stop.exit_status) == (15, 143)

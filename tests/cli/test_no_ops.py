"""The flags whose help says "no effect" are accepted, and change nothing."""

import pytest

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.declarations import declarations
from tests.stored.test_version_1 import CHECKPOINT, STORED
from tests.support.commands import curve, record, seqtrain
from tests.support.decoding import tagged
from tests.train.jobs import train, weights

MODEL = ["--path", CHECKPOINT, "--cpu"]
TEXT = b"w1 w2 w3 w4\nw5\n"


def no_ops(command):
    return [
        flag
        for flag in declarations(COMMANDS[command].settings)
        if flag.spec.help.startswith("no effect")
        or ("no effect outside training" in flag.spec.help and command != "train")
        or f"no effect in {command}" in flag.group
    ]


def with_another_value(flag):
    """Than its default."""
    if flag.is_switch:
        return [flag.flag]
    if flag.choices:
        return [flag.flag, flag.choices[-1]]
    if flag.type in (int, float):
        return [flag.flag, (flag.default or 0) + 3]
    return [flag.flag, not flag.default if flag.type is bool else "other"]


def preprocessed(work, name, flags):
    work.run(work.paired(["a b", "c"], ["x", "y z"]), *flags, into=name)
    return work.files("*")


def trained(work, name, flags):
    job = f"--cpu --store-ema --max-update 3 {' '.join(map(str, flags))}"
    train(STORED / "data", name, job)
    tensors = {key: value.tolist() for key, value in weights(name).items()}
    return curve(name), record(name, "valid")[-1]["loss"], tensors


def validated(work, name, flags):
    report = ["--batch-size", 5, "--metrics-file", name / "metrics.jsonl"]
    seqtrain("validate", STORED / "data", *MODEL, *report, *flags)
    return {key: record(name, "valid")[-1][key] for key in ("loss", "ntokens", "nsentences")}


def generated(work, name, flags):
    out = seqtrain("generate", STORED / "data", *MODEL, "--nbest", 2, *flags).out
    return tagged(out), out.splitlines()[-1]


def typed(work, name, flags):
    return tagged(seqtrain("interactive", *MODEL, *flags, stdin=TEXT).out)


def translated(work, name, flags):
    return seqtrain("translate", *MODEL, "--nbest", 2, *flags, stdin=TEXT).out


def evaluated(work, name, flags):
    text = work.write("test.tsv", "w1 w2 w3 w4\tw1 w2 w3\nw5\tw5 w6\n")
    return seqtrain("evaluate", *MODEL, "--testpref", text, *flags).out


def scored(work, name, flags):
    return seqtrain("score", "-r", work.write("ref", "w1 w2 w3 w4\nw6\n"), *flags, stdin=TEXT).out


RESULTS = {
    "preprocess": preprocessed,
    "train": trained,
    "validate": validated,
    "generate": generated,
    "interactive": typed,
    "translate": translated,
    "evaluate": evaluated,
    "score": scored,
}


# selftest has only those of every command with a device, and its result is a time.
@pytest.mark.parametrize("command", [c for c in COMMANDS if no_ops(c) and c != "selftest"])
def test_they_change_no_result(work, tmp_path, command):
    flags = [word for flag in no_ops(command) for word in with_another_value(flag)]
    if "--num-shards" in flags:
        flags += ["--num-shards", 4]  # above --shard-id
    usual = RESULTS[command](work, tmp_path / "usual", [])
    assert usual and RESULTS[command](work, tmp_path / "flagged", flags) == usual
    assert not (tmp_path / "other").exists()

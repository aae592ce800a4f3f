from dataclasses import dataclass

import pytest

from seqtrain.config.data import BatchOptions, ValidBatchOptions
from seqtrain.config.parser import parse
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class Settings(BatchOptions, ValidBatchOptions):
    """Both groups."""


def parsed(line):
    return parse(Settings, line.split(), "train")


def test_shapes_parse_in_both_spellings_and_any_order():
    assert parsed("--input_shapes 256x64 512*32").buckets == [(512, 32), (256, 64)]


@pytest.mark.parametrize(
    ("line", "source", "target"),
    [
        ("", True, False),
        ("--left-pad-source --left-pad-target", False, True),
        ("--left-pad-source False --left-pad-target False", False, False),
        ("--left-pad-source=True --left-pad-target True", True, True),
    ],
)
def test_padding_flags_read_as_in_fairseq_and_its_fork(line, source, target):
    settings = parsed(line)
    assert (settings.left_pad_source, settings.left_pad_target) == (source, target)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"--input_shapes {word}", "such as 256x64") for word in ("64", "0x8", "8x", "2x2x2")),
        ("--input_shapes 256x32 256x64", "longer and fewer rows"),
        ("--input_shapes 256x32 128x32", "longer and fewer rows"),
        ("--input_shapes 8x8 --max-tokens 64", "and --max-tokens exclude"),
        ("--input_shapes 8x8 --max-sentences 4", "and --batch-size exclude"),
        ("--pack --batch-size 4", "--pack and --batch-size exclude"),
        ("--pack --input_shapes 8x8 4x16", "one shape"),
        ("--max-tokens 0", "at least 1"),
    ],
)
def test_flags_that_cannot_work_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        parsed(line)


@pytest.mark.parametrize(
    ("line", "same_as"),
    [
        ("--pack --input_shapes 8x8", "--pack --input_shapes 8x8"),
        ("--max-tokens 9 --batch-size 2 --max-tokens-valid 5", "--max-tokens 5 --batch-size 2"),
        ("--pack --input_shapes 8x8 --max-tokens-valid 99", "--pack --max-tokens 99"),
        ("--pack --max-tokens 99 --batch-size-valid 3", "--max-tokens 99 --batch-size 3"),
        ("--input_shapes 8x8 --max-sentences-valid 3", "--batch-size 3"),
    ],
)
def test_validation_is_batched_like_training_but_for_its_own_flags(line, same_as):
    settings = parsed(line)
    assert settings.validation_batches(settings.group(BatchOptions)) == parse(
        BatchOptions, same_as.split(), "train"
    )

"""Untrained models with lively outputs, and a reader for fairseq's S, T, H, D and P lines."""

import random
import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from seqtrain.checkpoint.files import write_checkpoint
from seqtrain.config.model import ModelOptions
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.state import (
    OUTPUT_PROJECTION,
    SOURCE_EMBEDDINGS,
    TARGET_EMBEDDINGS,
    checkpoint_state,
)
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import Dictionary, SpecialIds
from seqtrain.text.vocabulary import Vocabulary

PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
_SIZES = {"embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2, "layers": 2}


def word_vocabulary(words=12, target_words=None):
    """w0, w1, ... on both sides, unless the target has words of its own."""
    source = Dictionary((f"w{n}", 1) for n in range(words))
    target = source if target_words is None else Dictionary((w, 1) for w in target_words)
    return Vocabulary(("src", "tgt"), source, target)


def lively_model(vocabulary, seed=1, **options):
    """Every parameter matters, the output depends on the source, and sentences end unevenly."""
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _SIZES.items()}
    model = Transformer(ModelOptions(**{**sizes, **options}), vocabulary, seed)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.dim() == 1:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
        elif ".layers." in name:
            parameter *= 2.5
    output = model.decoder.output_projection.weight
    output[vocabulary.target.eos] *= 1.5
    output[vocabulary.target.bos] *= 0.1
    return model.eval()


def with_other_special_ids(model):
    """The same untied model, with other special ids on each side. Its decoder starts at pad."""
    old = model.vocabulary
    source = Dictionary.from_text(old.source.to_text(), SpecialIds(bos=3, pad=0, eos=6, unk=2))
    last = len(old.target) - 1
    target = Dictionary.from_text(old.target.to_text(), SpecialIds(bos=5, pad=last, eos=0, unk=1))
    vocabulary = replace(old, source=source, target=target, decoder_start=(target.pad,))
    state = model.state_dict()
    for key, before, after in (
        (SOURCE_EMBEDDINGS, old.source, source),
        (TARGET_EMBEDDINGS, old.target, target),
        (OUTPUT_PROJECTION, old.target, target),
    ):
        state[key] = state[key][before.indices(after.symbols)]
    # Exchanged, so that a decoder that still starts at the end marker gives other results.
    state[TARGET_EMBEDDINGS][[target.pad, target.eos]] = state[TARGET_EMBEDDINGS][
        [target.eos, target.pad]
    ]
    other = Transformer(model.options, vocabulary, seed=None)
    other.load_state_dict(state)
    return other.requires_grad_(False).eval()


def save_model(path, model, vocabulary):
    write_checkpoint(Checkpoint(checkpoint_state(model), model.options.to_dict(), vocabulary), path)
    return path


def lively_checkpoint(path, vocabulary, seed=1, **options):
    return save_model(path, lively_model(vocabulary, seed, **options), vocabulary)


def random_lines(count, words=12, lengths=(1, 9), seed=3):
    rng = random.Random(seed)
    return [
        " ".join(f"w{rng.randrange(words)}" for _ in range(rng.randint(*lengths)))
        for _ in range(count)
    ]


def as_input(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def tagged(output, kinds="STHDP"):
    """(kind, number, fields) of each such line, in order."""
    matches = (re.fullmatch(rf"([{kinds}])-(\d+)\t(.*)", line) for line in output.split("\n"))
    return [(match[1], int(match[2]), match[3].split("\t")) for match in matches if match]


def texts(output, kind="D"):
    """The text of one kind of line, in the order of the input."""
    return [fields[-1] for _, _, fields in sorted(tagged(output, kind), key=lambda line: line[1])]


def _with_copies_in_order(lines):
    """Two diverse groups can find one text with one total, and rounding then orders the copies."""
    copies, text = defaultdict(list), None
    for place, (kind, number, fields) in enumerate(lines):
        text = fields[-1] if kind == "H" else text
        if kind == "P":
            copies[number, text].append(place)
    for places in copies.values():
        ordered = sorted((lines[p] for p in places), key=lambda p: [*map(float, p[2][0].split())])
        for place, line in zip(places, ordered, strict=True):
            lines[place] = line
    return lines


def assert_same_lines(ours, theirs, same_order=True):
    """The same texts, with scores within 1e-3."""
    ours, theirs = (_with_copies_in_order(tagged(output)) for output in (ours, theirs))
    if not same_order:
        ours, theirs = (sorted(lines, key=lambda line: line[1]) for lines in (ours, theirs))
    assert ours
    assert [line[:2] for line in ours] == [line[:2] for line in theirs]
    for (kind, number, fields), (_, _, expected) in zip(ours, theirs, strict=True):
        if kind != "P":
            assert fields[-1] == expected[-1], f"{kind}-{number}"
        if kind in "HDP":
            scores, wanted = ([float(s) for s in f[0].split()] for f in (fields, expected))
            assert scores == pytest.approx(wanted, abs=1e-3), f"{kind}-{number}"


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

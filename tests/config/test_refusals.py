"""What belongs to the rest of fairseq is named as such, and what fairseq ignores is accepted."""

import argparse

import pytest
import torch

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.declarations import declarations
from seqtrain.config.fairseq import ignored_flags
from seqtrain.config.parser import parse_given
from seqtrain.model.state import checkpoint_state
from tests.support.commands import seqtrain
from tests.support.decoding import lively_model, word_vocabulary


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --tokens-per-sample 512", "a fairseq flag for language models"),
        ("train --encoder-hidden-size 8", "a fairseq flag for LSTM models"),
        ("generate --sample-rate 8", "a fairseq flag for speech models"),
        ("train --task translation_lev", "belongs to fairseq's non-autoregressive models"),
        ("train --criterion ctc", "belongs to fairseq's speech models"),
        ("train --optimizer adamax", "belongs to fairseq's other optimisers"),
        ("train --arch fconv_iwslt_de_en", "one of fairseq's convolutional models"),
        ("train --arch transformer_lm_gpt", "one of fairseq's language models"),
        ("train --langtoks {}", "--langtoks is a fairseq flag"),
        ("generate --moses-target-lang de", "Moses follows --source-lang"),
        ("train --method hMoElp --user-dir experts", "A plug-in cannot add flags"),
        ("validate --eval-bleu", "belongs to `seqtrain train`"),
    ],
)
def test_another_familys_flag_or_choice_is_named(line, message):
    command, *flags = line.split()
    error = seqtrain(command, "data", *flags, status=2).err
    assert message in error and "Did you mean" not in error


@pytest.mark.parametrize("command", ["preprocess", "train", "validate", "generate", "interactive"])
def test_a_flag_that_fairseq_ignores_sets_nothing_and_is_warned_of(command, caplog):
    settings = COMMANDS[command].settings
    own = {declaration.flag for declaration in declarations(settings)}
    ignored = {flag: count for flag, count in ignored_flags(command).items() if flag not in own}
    words = [word for flag, count in ignored.items() for word in [flag, "1"][: 1 + bool(count)]]
    assert parse_given(settings, words, command) == {}
    assert [message.split()[0] for message in caplog.messages] == list(ignored) != []


def fairseq_checkpoint(folder, **settings):
    vocabulary = word_vocabulary()
    model = lively_model(vocabulary)
    for language in ("src", "tgt"):
        vocabulary.source.save(folder / f"dict.{language}.txt")
    args = argparse.Namespace(**model.options.to_dict(), **settings)
    torch.save({"args": args, "model": checkpoint_state(model)}, folder / "model.pt")
    return folder, "-s", "src", "-t", "tgt", "--path", folder / "model.pt", "--max-len-b", 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "translation_from_pretrained_xlm"}, "task translation_from_pretrained_xlm"),
        ({"task": "translation", "quant_noise_scalar": 0.1}, "built with --quant-noise-scalar"),
        ({"task": "translation", "full_context_alignment": True}, "--full-context-alignment"),
    ],
)
def test_a_checkpoint_that_would_be_decoded_otherwise_is_refused(tmp_path, settings, message):
    words = fairseq_checkpoint(tmp_path, **settings)
    assert message in seqtrain("interactive", *words, "--print-alignment", status=2).err


def test_a_plugins_task_is_refused_until_the_user_vouches_for_it(tmp_path):
    words = fairseq_checkpoint(tmp_path, task="rdrop_translation")
    assert "add --task translation" in seqtrain("translate", *words, status=2).err
    export = "export", "--format", "fairseq", "--path", tmp_path / "model.pt", "-o", tmp_path / "f"
    assert "task rdrop_translation" in seqtrain(*export, status=2).err
    assert seqtrain("translate", *words, "--task", "translation", stdin=b"w1 w2\n").out.strip()

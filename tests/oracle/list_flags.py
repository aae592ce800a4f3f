"""Run by fairseq's interpreter: prints, as JSON, its commands' flags and defaults."""

import argparse
import contextlib
import json
import sys
from unittest import mock

from fairseq import options
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY
from fairseq_cli import score

DECODING_CHOICES = {
    "--bpe": ["sentencepiece", "subword_nmt"],
    "--tokenizer": ["moses"],
    "--scoring": ["bleu", "sacrebleu", "chrf"],
}
TRAINING_CHOICES = {
    "--optimizer": ["adam", "sgd", "nag", "adagrad", "adafactor"],
    "--lr-scheduler": [
        *("tri_stage", "triangular", "step", "manual"),  # first, as the last default stays
        *("fixed", "inverse_sqrt", "cosine", "polynomial_decay", "reduce_lr_on_plateau"),
    ],
    "--criterion": ["cross_entropy", "label_smoothed_cross_entropy"],
}


def flags_of(parser):
    actions = parser._option_string_actions.items()
    return {flag: {"takes_value": a.nargs != 0, "default": a.default} for flag, a in actions}


def offered(make_parser, words, choices):
    """A parser grows the flags of the task, the model and each choice while it parses."""
    found = {}
    for extra in [[]] + [[flag, name] for flag, names in choices.items() for name in names]:
        parser = make_parser()
        # Stop short of the last parse, which would ask for each choice's required flags.
        stop = mock.patch.object(argparse.ArgumentParser, "parse_args", side_effect=StopIteration)
        with stop, contextlib.suppress(StopIteration):
            options.parse_args_and_arch(parser, [*words, "--task", "translation", *extra])
        found.update(flags_of(parser))
    return found


def registered():
    """The flags of every task, model, criterion and so on, and the names that choose them."""
    registries = {name: entry["registry"] for name, entry in REGISTRIES.items()}
    registries |= {"task": TASK_REGISTRY, "arch": ARCH_MODEL_REGISTRY}
    flags = set()
    for member in {member for registry in registries.values() for member in registry.values()}:
        parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
        if hasattr(member, "add_args"):
            member.add_args(parser)
        elif dataclass := getattr(member, "__dataclass", None):
            gen_parser_from_dataclass(parser, dataclass())
        flags.update(flag for flag in flags_of(parser) if flag.startswith("--"))
    return {"flags": sorted(flags), "choices": {key: list(r) for key, r in registries.items()}}


def model_settings(*words):
    parser = options.get_training_parser()
    return vars(options.parse_args_and_arch(parser, ["D", "--task", "translation", *words]))


if __name__ == "__main__":
    train_choices = {**DECODING_CHOICES, **TRAINING_CHOICES}
    flags = {
        "preprocess": flags_of(options.get_preprocessing_parser()),
        "train": offered(options.get_training_parser, ["D", "-a", "transformer"], train_choices),
        "generate": offered(options.get_generation_parser, ["D"], DECODING_CHOICES),
        "interactive": offered(options.get_interactive_generation_parser, ["D"], DECODING_CHOICES),
        "validate": offered(options.get_validation_parser, ["D"], DECODING_CHOICES),
        "score": flags_of(score.get_parser()),
    }
    models = [model_settings(*words) for words in json.load(sys.stdin)]
    print(json.dumps({"flags": flags, "models": models, "all": registered()}, default=str))

"""`seqtrain demo` preprocesses, trains on and translates a generated corpus."""

import contextlib
import io
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from seqtrain.cli.demo_corpus import write_corpus
from seqtrain.config.conditions import flag_of
from seqtrain.config.train import DemoSettings
from seqtrain.errors import GateError, InputError
from seqtrain.io.outputs import temporary_directory
from seqtrain.io.text import read_lines

_SIZES = {"test": 200, "valid": 200, "train": 20_000}
_EXAMPLES_SHOWN = 8
_TRAINING = """
    --cpu --arch transformer_small --encoder-layers 2 --decoder-layers 2 --share-all-embeddings
    --dropout 0 --optimizer adam --adam-betas 0.9,0.98 --lr 0.003 --clip-norm 1
    --lr-scheduler hold_decay --warmup-updates 50 --pack --max-tokens 768 --no-epoch-checkpoints
"""


def demo(settings: DemoSettings, run_command: Callable[[str, Sequence[str]], None]) -> None:
    def show_and_run(command: str, **flags: object) -> None:
        argv = shlex.split(command)
        for name, value in flags.items():
            argv += [flag_of(name), str(value)]
        print(f"\n$ seqtrain {shlex.join(argv)}", flush=True)
        run_command(argv[0], argv[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII locale has no umlauts.
    with _working_folder(settings.output) as folder:
        write_corpus(folder, _SIZES, settings.seed)
        print(
            f"The corpus is synthetic: {_SIZES['train']:,} English-German pairs from a small "
            "grammar, with German's agreement and word order."
        )
        data, run, output = folder / "data", folder / "run", folder / "test.out"
        show_and_run(
            "preprocess -s en -t de --spm-vocab-size 600",
            trainpref=folder / "train",
            validpref=folder / "valid",
            destdir=data,
        )
        show_and_run(
            f"train {shlex.quote(str(data))} {_TRAINING}",
            max_update=settings.max_update,
            seed=settings.seed,
            save_dir=run,
        )
        show_and_run(
            "translate --cpu",
            path=run / "checkpoint_last.pt",
            max_len_b=40,
            input=folder / "test.en",
            output=output,
        )
        _score([folder / "test.en", folder / "test.de", output], settings.target_correct)


@contextlib.contextmanager
def _working_folder(output: str | None) -> Iterator[Path]:
    if output is None:
        with temporary_directory() as temporary:
            yield temporary
        return
    folder, remedy = Path(output), "Give --output a new or empty folder."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError("this folder is not empty.", remedy, folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write here: {error.strerror}.", remedy, folder) from None
    yield folder


def _score(files: list[Path], target: float) -> None:
    rows = list(zip(*(read_lines(str(file)) for file in files), strict=True))
    print(f"\nThe first {_EXAMPLES_SHOWN} test sentences, none of which the model has seen:\n")
    for english, german, translation in rows[:_EXAMPLES_SHOWN]:
        verdict = "right" if translation == german else f"wrong: {german}"
        print(f"  {english}\n  {translation}  [{verdict}]\n")
    correct = sum(german == translation for _, german, translation in rows)
    print(f"{correct} of {len(rows)} unseen synthetic sentences are translated exactly right.")
    if correct < target * len(rows):
        raise GateError(
            f"{correct / len(rows):.1%} of the translations are right, less than {target:.1%}.",
            "Train for longer with --max-update.",
        )

"""How a model copes with capitals, typos and things to copy, in `translate` and on its own.

The changes and the checks share no code with the trainer, and some are of kinds that it never
draws. To measure a model that is trained already:

    python -m benchmarks.robustness SAVE_DIR CORPUS/valid en de
"""

import json
import re
import string
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

from sacrebleu import corpus_bleu

from benchmarks.processes import run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.workloads import Bench, read_lines

Translate = Callable[[list[str]], list[str]]

_CHANGED_LINES = 300
_POSITIONAL = re.compile(r"%(?:(\d+)\$)?([-+#0]?\d*(?:\.\d+)?l{0,2}[sdifuxgc])")
_NAMED = re.compile(r"%\(\w+\)[sdf]|\{\w*\}|</?\w[^<>]*>")
_OTHER_ITEMS = (
    *("%1$s", "%-8.3lf", "{0:>10}", "{{ user.name }}", "${HOME}", "%{count}", '<x id="1"/>'),
    *(
        "https://example.org/a?b=1",
        "ann.lee@example.org",
        "🦊",
        "☎",
        "ไทย",
        "שלום",
        "ქართული",
        "አማርኛ",
    ),
)


def robust(bench: Bench) -> None:
    """the default recipe's model on capitals, typos, numbers and placeholders"""
    folder = bench.fresh_folder()
    run(seqtrain("train", *bench.text_flags(bench.corpus), "--save-dir", folder))
    report(folder, bench.corpus / "test", bench.source, bench.target)
    costs(folder, read_lines(bench.corpus / f"test.{bench.source}"), bench.repeats)


def costs(model: Path, lines: list[str], repeats: int) -> None:
    """Print what the guard and the variants cost, in the processor's time."""
    from seqtrain import load, parse_args
    from seqtrain.config.sources import given_values
    from seqtrain.data.directory import DataDirectory
    from seqtrain.data.model_input import ModelInput
    from seqtrain.data.tasks import build_task
    from seqtrain.plan.job import plan_job

    def lap(work: Callable[[], int]) -> Lap:
        started = time.process_time()
        return Lap(work() / (time.process_time() - started), 0)

    def translating(**options: object) -> Callable[[], Lap]:
        translator = load(model, **options)
        return partial(lap, lambda: len(translator.translate(lines)))

    for beam in (5, 1):
        both = {"--no-guard": translating(beam=beam, guard=False), "guard": translating(beam=beam)}
        race(f"beam {beam}", "lines a CPU second", both, repeats)

    plan = plan_job(given_values(parse_args(["--config", str(model / "config.toml")])))
    data = ModelInput(DataDirectory(plan.config.data), plan.vocabulary, sys.maxsize)
    task, epochs = build_task(plan.config, data), count(1)

    def next_epoch() -> int:
        target = task.training_set(next(epochs)).target
        return int(target.lengths.sum()) if target else 0

    next_epoch()  # The first one also studies the corpus.
    race("an epoch", "target tokens a CPU second", {"variants": partial(lap, next_epoch)}, repeats)


def report(model: Path, prefix: Path, source: str, target: str) -> None:
    from seqtrain import load

    sources, references = (read_lines(Path(f"{prefix}.{side}")) for side in (source, target))
    with tempfile.TemporaryDirectory() as scratch:
        contenders = load(model).translate, _exported(model, Path(scratch) / "model")
        columns = [dict(_figures(translate, sources, references)) for translate in contenders]
    print(f"\n| {prefix.parent.name} | `translate` | the model alone | the references |")
    print("| --- | ---: | ---: | ---: |")
    of_references = dict(_faults(sources, references))
    for name in columns[0]:
        print(
            f"| {name} | {columns[0][name]} | {columns[1][name]} | {of_references.get(name, '')} |"
        )


def _exported(model: Path, folder: Path) -> Translate:
    import ctranslate2
    import sentencepiece

    run(seqtrain("export", "--path", model, "--format", "ctranslate2", "--output", folder))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.model"))
    translator = ctranslate2.Translator(str(folder))
    longest = json.loads((folder / "usage.json").read_bytes())["max_decoding_length"]

    def translate(lines: list[str]) -> list[str]:
        results = translator.translate_batch(
            pieces.encode(lines, out_type=str),
            beam_size=5,
            max_batch_size=32,
            max_decoding_length=longest,
        )
        return [pieces.decode(result.hypotheses[0]) for result in results]

    return translate


def _figures(
    translate: Translate, sources: list[str], references: list[str]
) -> Iterator[tuple[str, str]]:
    found, rng = translate(sources), Random(0)
    yield "BLEU", f"{corpus_bleu(found, [references], force=True).score:.1f}"
    yield from _faults(sources, found)

    def uncased_bleu(lines: list[str]) -> float:
        return corpus_bleu(lines, [references], lowercase=True, force=True).score

    changes: dict[str, Callable[[str], str]] = {
        "in capitals": str.upper,
        "in title case": string.capwords,
        "with one typo a line": lambda line: _with_typo(line, rng),
    }
    for name, change in changes.items():
        share = uncased_bleu(translate(list(map(change, sources)))) / uncased_bleu(found)
        yield f"share of that, without case, {name}", f"{share:.0%}"

    lines = sources[:_CHANGED_LINES]
    added = {
        "numbers of 3 to 5 digits": [str(int(10 ** rng.uniform(2, 5))) for _ in lines],
        "other placeholders, addresses and scripts": rng.choices(_OTHER_ITEMS, k=len(lines)),
    }
    for name, items in added.items():
        found = translate([_with_word(*pair, rng) for pair in zip(lines, items, strict=True)])
        kept = sum(
            len(re.findall(rf"(?<!\d){re.escape(item)}(?!\d)", line)) == 1
            for item, line in zip(items, found, strict=True)
        )
        yield f"added {name} that survive", f"{kept / len(lines):.1%}"


def _faults(sources: list[str], found: list[str]) -> Iterator[tuple[str, str]]:
    pairs = list(zip(sources, found, strict=True))
    coded = [_codes(source) != _codes(line) for source, line in pairs if any(_codes(source))]
    counted = [_numbers(source) <= _numbers(line) for source, line in pairs if _numbers(source)]
    looping = [_loops(line) and not _loops(source) for source, line in pairs]
    yield f"broken lines, of {len(coded)} with a placeholder or tag", str(sum(coded))
    yield f"lines that keep their numbers, of {len(counted)}", str(sum(counted))
    yield f"loops in {len(pairs):,} lines", str(sum(looping))


def _codes(line: str) -> tuple[set[tuple[int, str]], Counter[str]]:
    """Return each argument's number with its conversion, and the named placeholders and tags."""
    arguments = enumerate(_POSITIONAL.findall(line.replace("%%", "")), 1)
    return {(int(given or n), kind) for n, (given, kind) in arguments}, Counter(
        _NAMED.findall(line)
    )


def _numbers(line: str) -> Counter[str]:
    return Counter(re.findall(r"\d+", _NAMED.sub(" ", _POSITIONAL.sub(" ", line))))


def _loops(line: str) -> bool:
    """A loop is a word or a phrase four times in a row, or a part of a word six times."""
    return bool(re.search(r"(?<!\S)(\w\S*(?: \S+){0,5} )\1{3}|(\w+?)\2{5}", f"{line} "))


def _with_typo(line: str, rng: Random) -> str:
    """Swap, drop, double or replace one letter, in a word of four letters or more."""
    if not (words := list(re.finditer(r"[^\W\d_]{4,}", line))):
        return line
    word = rng.choice(words)
    at = rng.randrange(word.start(), word.end() - 1)
    one, two = line[at], line[at + 1]
    typed = rng.choice((two + one, two, one + one + two, rng.choice(string.ascii_lowercase) + two))
    return line[:at] + typed + line[at + 2 :]


def _with_word(line: str, word: str, rng: Random) -> str:
    words = line.split()
    words.insert(rng.randint(0, len(words)), word)
    return " ".join(words)


if __name__ == "__main__":
    report(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

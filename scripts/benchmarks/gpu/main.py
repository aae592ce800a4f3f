"""Tests one GPU, and races fairseq on it with generated pairs of WMT's lengths."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.figures import Races, of_tests, text_of
from benchmarks.gpu.steps import Runner, Stage, Step
from benchmarks.processes import Command, seqtrain
from benchmarks.training import for_updates

_PARTS = ("selftest", "tests", "kernels", "training", "recipe", "search")
_ARCHITECTURES = {"base": "transformer_wmt_en_de", "big": "transformer_vaswani_wmt_en_de_big"}
_USUAL = """
    --share-all-embeddings --optimizer adam --adam-betas (0.9,0.98) --lr 0.0001 --fp16
    --fp16-init-scale 4 --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --valid-subset train --disable-validation
"""
_ONE_GPU = ("--distributed-world-size", 1, "--log-format", "json")
_MEAN_LENGTH = 29
_SHARE_OF_MEMORY = 0.75


class Sizes(NamedTuple):
    model: str = ""
    """Flags that override each architecture's sizes."""
    recipe: str = ""
    tests: str = "tests/gpu"
    types: int = 32_768
    odd_types: int = 58_101
    longest: int = 250
    max_tokens: int = 4096
    warm_up: int = 100
    """Twice as many updates are timed."""
    recipe_pairs: int = 29_000
    recipe_types: int = 8000
    sentences: int = 120
    """The sentences in a batch of the kernels and of the search."""
    search_batches: int = 20
    output_length: int = _MEAN_LENGTH


_TINY_MODEL = " ".join(
    f"--{side}-layers 1 --{side}-embed-dim 32 --{side}-ffn-embed-dim 64 --{side}-attention-heads 2"
    for side in ("encoder", "decoder")
)
_TINY = Sizes(
    model=_TINY_MODEL,
    recipe=f"{_TINY_MODEL} --max-tokens 128",
    tests="tests/gpu/test_pretrained.py tests/gpu/test_lora.py",
    types=256,
    odd_types=101,
    longest=32,
    max_tokens=256,
    warm_up=2,
    recipe_pairs=200,
    recipe_types=256,
    sentences=2,
    search_batches=2,
    output_length=3,
)


def _module(name: str, *words: object) -> Command:
    return [sys.executable, "-m", f"benchmarks.gpu.{name}", *words]


class Benchmark:
    def __init__(self, sizes: Sizes, scratch: Path) -> None:
        self._sizes, self._scratch, self._races = sizes, scratch, Races()

    def stages(self, parts: list[str]) -> list[Stage]:
        """Only work that is not timed shares the GPU. The shares are seconds of a whole run."""
        sizes, first, second = self._sizes, [], []
        if "selftest" in parts:
            first.append(Step("selftest", lambda: [seqtrain("selftest")], text_of))
        if "tests" in parts:
            second.append(Step("tests", self._tests, of_tests))
        if {"training", "recipe", "search"} & set(parts):
            first.append(Step("data", self._data))
        if "training" in parts:
            second += [self._compilation(name, self._usual(name)) for name in _ARCHITECTURES]
        if "recipe" in parts:
            second.append(self._compilation("recipe", self._recipe()))
        if "search" in parts:
            second.append(Step("search-model", self._search_model))
        stages = [Stage(80, first), Stage(120, second)]
        if "kernels" in parts:
            command = _module("kernels", sizes.sentences, sizes.odd_types)
            stages.append(Stage(20, [Step("kernels", lambda: [command], text_of)]))
        if "training" in parts:
            stages += [*self._training_races(), self._short_of_memory(), self._profile()]
        if "recipe" in parts:
            stages += self._without_and_with_graphs("recipe", 20, self._recipe())
        if "search" in parts:
            stages.append(self._search("beam-fairseq"))
            stages.append(self._search("beam-no-graphs", "beam-fairseq"))
            stages.append(self._search("beam", "beam-fairseq", "beam-no-graphs"))
        return [stage for stage in stages if stage.steps]

    # Preparations

    def _tests(self) -> list[Command]:
        workers = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
        options = ["-v", "-n", workers, "--dist", "worksteal", "--tb", "short"]
        pytest = [sys.executable, "-m", "pytest", *options, *self._sizes.tests.split()]
        return [["env", "OMP_NUM_THREADS=1", *pytest]]

    def _data(self) -> list[Command]:
        sizes = self._sizes
        corpora = {
            "training": (4 * sizes.warm_up * sizes.max_tokens // _MEAN_LENGTH, sizes.types),
            "recipe": (sizes.recipe_pairs, sizes.recipe_types),
            "search": (sizes.search_batches * sizes.sentences, sizes.types),
        }
        return [_module("data", self._scratch / n, *c, sizes.longest) for n, c in corpora.items()]

    def _compilation(self, name: str, job: list[object]) -> Step:
        """Fill Triton's cache, so that no race spends its time limit on compiling."""
        words = [*job, "--max-update", 1, "--no-save", *self._save_dir(f"compile-{name}")]
        return Step(f"compile-{name}", lambda: [seqtrain(*words)])

    def _search_model(self) -> list[Command]:
        folder = self._scratch / "search-model"
        job = [*self._usual("base"), "--stop-at-update", 0, "--no-gpu-kernels"]
        export = ["--path", folder / "checkpoint_last.pt", "--format", "fairseq"]
        return [
            seqtrain(*job, "--save-dir", folder),
            seqtrain("export", *export, "--output", self._scratch / "base.pt"),
        ]

    # Races

    def _training_races(self) -> list[Stage]:
        stages = []
        for model, share in (("base", 0), ("big", 5)):
            job, rival = self._usual(model), f"{model}-fairseq"
            stages.append(self._training(rival, 35 + share, job))
            stages += self._without_and_with_graphs(model, 22 + share, job, rival)
            stages.append(self._training(f"{model}-packed", 22 + share, [*job, "--pack"], rival))
        return stages

    def _without_and_with_graphs(
        self, name: str, share: int, job: list[object], *rivals: str
    ) -> list[Stage]:
        plain = f"{name}-no-graphs"
        command = self._contender(name, *self._timed(name, job))
        figures = partial(self._races.same_training, name, [*rivals, plain])
        return [
            self._training(plain, share, job, *rivals),
            Stage(share, [Step(name, lambda: [command], figures)]),
        ]

    def _training(self, name: str, share: int, job: list[object], *rivals: str) -> Stage:
        command = self._contender(name, *self._timed(name, job))
        figures = partial(self._races.training, name, rivals)
        return Stage(share, [Step(name, lambda: [command], figures)])

    def _short_of_memory(self) -> Stage:
        name, rival = "big-short-of-memory", "big-packed"

        def commands() -> list[Command]:
            limit = _SHARE_OF_MEMORY * self._races.peak_of(rival)
            job = self._timed(name, [*self._usual("big"), "--pack"])
            return [self._contender(name, "--memory", limit, *job)]

        return Stage(40, [Step(name, commands, partial(self._races.same_training, name, [rival]))])

    def _profile(self) -> Stage:
        """A replay would hide which operation each kernel belongs to."""
        job = [*self._usual("big"), "--profile", "--max-update", 15, "--no-save"]
        command = seqtrain(*job, "--no-cuda-graphs", *self._save_dir("big-profile"))
        table = self._scratch / "big-profile" / "profile.txt"
        return Stage(25, [Step("big-profile", lambda: [command], lambda _: table.read_text())])

    def _search(self, name: str, *rivals: str) -> Stage:
        """An untrained model never ends a sentence, so both write a fixed number of tokens."""
        length, scratch = self._sizes.output_length, self._scratch
        job = ["generate", scratch / "search/data", "--path", scratch / "base.pt", "--fp16"]
        job += ["--gen-subset", "train", "--batch-size", self._sizes.sentences, "--quiet"]
        job += ["--beam", 4, "--min-len", length, "--max-len-b", length]
        command, figures = self._contender(name, *job), partial(self._races.search, name, rivals)
        return Stage(15 if rivals else 25, [Step(name, lambda: [command], figures)])

    # Commands

    def _usual(self, model: str) -> list[object]:
        job = ["train", self._scratch / "training/data", "--arch", _ARCHITECTURES[model], *_ONE_GPU]
        job += ["--max-tokens", self._sizes.max_tokens]
        return [*job, *_USUAL.split(), *self._sizes.model.split()]

    def _recipe(self) -> list[object]:
        job = ["train", self._scratch / "recipe/data", "--disable-validation", *_ONE_GPU]
        return [*job, *self._sizes.recipe.split()]

    def _timed(self, name: str, job: list[object]) -> list[object]:
        warm_up = self._sizes.warm_up
        return [*job, *for_updates(warm_up, 2 * warm_up), *self._save_dir(name)]

    def _save_dir(self, name: str) -> list[object]:
        return ["--save-dir", self._scratch / name]

    def _contender(self, name: str, *words: object) -> Command:
        if name.endswith("no-graphs"):
            return _module("contender", *words, "--no-cuda-graphs")
        if not name.endswith("fairseq"):
            return _module("contender", *words)
        fairseq = self._scratch / "fairseq"
        return _module("contender", "--fairseq", fairseq, *words)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark_gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; default: all")
    add("--minutes", type=float, default=9.5, help="the time that the steps share; default: 9.5")
    add("--output", type=Path, default=Path("build/gpu-results"), help="for the report and logs")
    add("--tiny", action="store_true", help="rehearse with tiny sizes and a few of the tests")
    add("--scratch", type=Path, required=True, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(_PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(_PARTS)}")
    sizes = _TINY if given.tiny else Sizes()
    benchmark = Benchmark(sizes, given.scratch)
    runner = Runner(given.output)
    failed = runner.run(benchmark.stages(given.parts or list(_PARTS)), 60 * given.minutes)
    runner.report(f"These steps failed: {', '.join(failed)}." if failed else "Every step passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

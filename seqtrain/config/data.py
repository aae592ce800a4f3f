"""Where binarised data is, and how it is read."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.options import Options, option
from seqtrain.errors import InputError

DatasetFormat = Literal["mmap", "lazy", "cached", "raw"]


@dataclass(kw_only=True)
class LanguageOptions(Options):
    """Languages."""

    source_lang: str | None = option(None, "source language", aliases=["-s"], metavar="LANG")
    target_lang: str | None = option(None, "target language", aliases=["-t"], metavar="LANG")

    def check(self) -> None:
        for language in (self.source_lang, self.target_lang):
            if language is not None and (not language or set(language) & set("/\\")):
                raise InputError(
                    f"{language!r} cannot name a language, as it becomes part of file names.",
                    "Use a code such as en or pt_BR.",
                )


@dataclass(kw_only=True)
class DataOptions(LanguageOptions):
    """Data directory."""

    data: str | None = option(
        None,
        "data directory or its URL; with DIR1:DIR2, epochs train on each in turn",
        positional=True,
    )
    dataset_impl: DatasetFormat | None = option(
        None, "raw reads tokenised text; the binary formats are recognised by their content"
    )
    upsample_primary: int = option(
        1, "times an epoch repeats the first shard (train, beside train1, ...); -1 means 1"
    )
    truncate_source: bool = option(False, "cut sources to --max-source-positions")

    def check(self) -> None:
        if self.upsample_primary < 1 and self.upsample_primary != -1:
            raise InputError(
                f"--upsample-primary is {self.upsample_primary}, but must be at least 1."
            )

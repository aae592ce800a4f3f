"""The settings of `export`."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.data import LanguageOptions, TokenizerOptions
from seqtrain.config.options import REQUIRED, flag_of, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class ExportSettings(LanguageOptions, TokenizerOptions):
    """Hand a model to another runtime."""

    path: str = option(REQUIRED, "checkpoint to export", metavar="FILE")
    format: Literal["fairseq", "ctranslate2", "hf"] = option(
        REQUIRED, "a checkpoint for fairseq, or a folder for CTranslate2 or for transformers"
    )
    output: str = option(REQUIRED, "file or folder to write", aliases=["-o"], metavar="PATH")
    quantization: Literal["float32", "float16", "int8"] = option(
        "float32", "how CTranslate2's weights are stored"
    )
    data: str | None = option(
        None, "data directory; only a checkpoint from fairseq needs it", metavar="DIR"
    )
    overwrite: bool = option(False, "replace an earlier export", aliases=["--force"])

    def check(self) -> None:
        if not self.output:
            raise InputError("--output is empty.", "Name the file or folder to write.")
        if self.quantization != "float32" and self.format != "ctranslate2":
            raise InputError(f"--quantization {self.quantization} needs --format ctranslate2.")
        if (self.source_lang or self.target_lang) and not self.data:
            raise InputError("--source-lang and --target-lang choose the direction of --data.")
        for name in sorted(self.given & {"data", *TokenizerOptions().to_dict()}):
            if self.format == "fairseq":
                raise InputError(f"a fairseq checkpoint has no place for {flag_of(name)}.")

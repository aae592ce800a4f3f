"""An export's README.md, which is a model card with the Hugging Face Hub's metadata.

It holds no training text and no path. A checksum on its last line shows whether it was edited.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from seqtrain.config.metrics import title_of
from seqtrain.data.text_profile import TextProfile
from seqtrain.interop.exporting import trained_directions
from seqtrain.interop.snippet import Snippet
from seqtrain.metrics.ci_report import escape_markdown
from seqtrain.model.transformer import Transformer
from seqtrain.text.language_names import usual_code
from seqtrain.text.vocabulary import Vocabulary
from seqtrain.urls import redact, split_list
from seqtrain.version import __version__

CARD_FILE = "README.md"

_SUBSET_TITLES = {"valid": "validation"}


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    runtime: str
    """`ctranslate2` or `hf`."""
    quantization: str
    model: Transformer
    vocabulary: Vocabulary
    profile: TextProfile
    settings: Mapping[str, Any]
    base: Mapping[str, str]
    """The checkpoint's part `base`, which is about the model that training started from."""
    updates: int
    scores: Sequence[Mapping[str, Any]]
    """The checkpoint's part `scores`, which has an entry for each subset and direction."""
    snippet: Snippet

    def write(self, folder: Path) -> None:
        title = f"# {escape_markdown(self._title())}"
        sections = [title, "\n".join(self._facts()), *self._usage(), *self._results()]
        text = redact("\n\n".join([f"---\n{self._metadata()}\n---", *sections]))
        content = f"{text}\n\n".encode(errors="backslashreplace")
        (folder / CARD_FILE).write_bytes(content + _checksum_line(content))

    def _title(self) -> str:
        directions = trained_directions(self.vocabulary)
        if len(directions) != 1:
            return "Multilingual translation"
        return "Translation from {} to {}".format(*directions[0])

    def _languages(self) -> list[str]:
        languages = self.vocabulary.languages
        trained = dict.fromkeys(chain.from_iterable(trained_directions(self.vocabulary)))
        return list(trained or (languages.names if languages else ()))

    def _metadata(self) -> str:
        from huggingface_hub import EvalResult, ModelCardData  # It is slow to import.

        # Validation chose the checkpoint, and quantization changes it, so neither gives results.
        tested = [row for row in self.scores if row["subset"].startswith("test")]
        results = [
            EvalResult(
                task_type="translation",
                dataset_type="unknown",  # The Hub requires one, and seqtrain trains on files.
                dataset_name=f"The model's own test text, {_direction(row)}",
                dataset_split=row["subset"],
                metric_type=metric,
                metric_name=title_of(metric),
                metric_value=round(value, 2),
            )
            for row in (tested if self.quantization == "float32" else ())
            for metric, value in row["scores"].items()
        ]
        codes = dict.fromkeys(filter(None, map(_hub_code, self._languages())))
        return ModelCardData(
            language=list(codes) or None,
            pipeline_tag="translation",
            library_name="transformers" if self.runtime == "hf" else self.runtime,
            tags=["translation", "seqtrain"],
            base_model=self.base.get("hub_name"),
            model_name=self._title() if results else None,
            eval_results=results or None,
        ).to_yaml(line_break="\n")

    def _facts(self) -> Iterator[str]:
        options, directions = self.model.options, trained_directions(self.vocabulary)
        yield f"- **Languages:** {escape_markdown(', '.join(self._languages()))}"
        if len(directions) > 1:
            pairs = ", ".join(f"{source} to {target}" for source, target in directions)
            yield f"- **Directions:** {escape_markdown(pairs)}"
        size = sum(weight.numel() for weight in self.model.parameters())
        layers = f"{options.encoder_layers} + {options.decoder_layers} layers"
        yield f"- **Model:** an encoder-decoder Transformer with {layers} and {size:,} parameters"
        if name := self.base.get("hub_name"):
            link = f"[{escape_markdown(name)}](https://huggingface.co/{name})"
            yield f"- **Base model:** {link}, whose licence may also apply to this model"
        elif self.base.get("digest") or self.settings.get("finetune_from_model"):
            yield "- **Base model:** one that was loaded from files, and not by a name on the Hub"
        elif "digest" in self.base:  # Other toolkits do not say where training started.
            yield "- **Base model:** none"
        if self.profile.pairs:
            yield f"- **Training data:** {self._data_size(self.profile.pairs)}"
        if self.updates:
            yield f"- **Training:** {self.updates:,} updates"
        runtime = "transformers" if self.runtime == "hf" else "CTranslate2"
        yield f"- **Export:** for {runtime}, in {self.quantization}, by seqtrain {__version__}"

    def _data_size(self, pairs: int) -> str:
        """The profile counts what one epoch draws from, which may be one of several directories."""
        is_partial = len(split_list(self.settings.get("data") or "", ":")) > 1
        has_repeats = self.settings.get("upsample_primary", 1) > 1
        return f"{'at least ' * is_partial}{pairs:,} pairs{', counting repeats' * has_repeats}"

    def _usage(self) -> Iterator[str]:
        yield "## Usage"
        yield f"```sh\npip install {' '.join(self.snippet.packages)}\n```"
        yield "Run this code in the model's folder, or set `FOLDER` to that folder."
        yield f"```python\n{self.snippet.code}\n```"
        if self.vocabulary.languages:
            yield "`source` and `target` take the language codes as they are written above."
        if tags := self.vocabulary.tags:
            listed = escape_markdown(", ".join(tags))
            yield f"`tag` asks for the style of one training corpus. The tags are: {listed}"
        limit = self.model.options.max_source_positions
        yield f"The model reads at most {limit:,} tokens at a time."

    def _results(self) -> Iterator[str]:
        yield "## Scores"
        if not self.scores:
            yield "No scores were stored with this model."
            return
        metrics = list(dict.fromkeys(metric for row in self.scores for metric in row["scores"]))
        heading = ["Text", "Direction", "Pairs", *map(title_of, metrics)]
        rows = [heading, ["---"] * len(heading), *(_cells(row, metrics) for row in self.scores)]
        yield "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
        yield (
            "seqtrain measured these scores at the end of training, with its own search. A score "
            "in brackets is that of copying the source."
        )
        if self.quantization != "float32":
            yield (
                f"**They were measured before the weights were quantized to {self.quantization}**, "
                "so this export may score differently."
            )
        signatures = (pair for row in self.scores for pair in row["signatures"].items())
        lines = (f"{title_of(metric)}: {signature}" for metric, signature in signatures)
        yield "\n".join(f"- {escape_markdown(line)}" for line in dict.fromkeys(lines))


def is_unedited_card(content: bytes) -> bool:
    text, gap, last_line = content.rpartition(b"\n\n")
    return last_line == _checksum_line(text + gap)


def _checksum_line(content: bytes) -> bytes:
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"<!-- seqtrain model card, version 1, checksum {digest} -->\n".encode()


def _hub_code(language: str) -> str | None:
    """The Hub takes only the codes of ISO 639, without a script or a region."""
    return usual_code(re.split("[-_]", language)[0])


def _direction(row: Mapping[str, Any]) -> str:
    return f"{row['source_lang']} to {row['target_lang']}"


def _cells(row: Mapping[str, Any], metrics: Sequence[str]) -> list[str]:
    cells = [_SUBSET_TITLES.get(row["subset"], row["subset"]), _direction(row), f"{row['pairs']:,}"]
    for metric in metrics:
        score, copied = row["scores"].get(metric), row["copy_scores"].get(metric)
        baseline = "" if copied is None else f" ({copied:.2f})"
        cells.append("" if score is None else f"{score:.2f}{baseline}")
    return cells

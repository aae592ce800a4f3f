"""GPT-2's byte-level BPE, which BART uses."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from seqtrain.config.data import TokenizerOptions
from seqtrain.errors import InputError, import_extra
from seqtrain.io import hub
from seqtrain.io.nested import parse_json
from seqtrain.io.text import read_lines

MERGES_FILE = "merges.txt"
ENCODER_FILE = "encoder.json"
_GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class ByteBpe:
    """The tokens are the pieces, or with an `encoder` the pieces' numbers, as in fairseq."""

    name: ClassVar[str] = "gpt2"

    merges: str = field(repr=False)
    """The merges, one on each line."""
    encoder: str = field(default="", repr=False)
    """A JSON object that maps each piece to its number."""

    @classmethod
    def from_options(cls, options: TokenizerOptions) -> "ByteBpe":
        stage = cls.load(options.gpt2_vocab_bpe or hub.download(_GPT2, MERGES_FILE) / MERGES_FILE)
        return stage.numbered(options.gpt2_encoder_json) if options.bpe == cls.name else stage

    @classmethod
    def load(cls, path: str | Path) -> "ByteBpe":
        merges, known = [], set(_byte_symbols())
        for number, line in enumerate(read_lines(path), 1):
            if not line or (number == 1 and line.startswith("#version")):
                continue
            if len(pair := line.split(" ")) != 2 or not known.issuperset(pair):
                problem = f"expected two earlier pieces to merge, found {line[:60]!r}."
                raise InputError(problem, "Give GPT-2's vocab.bpe, or a merges.txt.", path, number)
            merges.append(line)
            known.add("".join(pair))
        if not merges:
            raise InputError("there are no merges in this file.", path=path)
        return cls("\n".join(merges))

    def numbered(self, encoder_path: str | None) -> "ByteBpe":
        """Return this stage with the numbers of an encoder.json, or by default those of GPT-2."""
        numbers: Any = {piece: number for number, piece in enumerate(self.pieces())}
        if encoder_path is not None:
            try:
                given = parse_json("\n".join(read_lines(encoder_path)))
                numbers = {piece: int(given[piece]) for piece in numbers}
            except (ValueError, KeyError, TypeError) as error:
                problem = f"this file does not number the pieces of the merges ({error!r})."
                remedy = "Give the encoder.json that belongs to --gpt2-vocab-bpe."
                raise InputError(problem, remedy, encoder_path) from None
        return ByteBpe(self.merges, json.dumps(numbers))

    @classmethod
    def from_state(cls, state: Mapping[str, str]) -> "ByteBpe":
        return cls(state["merges"], state["encoder"])

    def to_state(self) -> dict[str, str]:
        return {"bpe": self.name, "merges": self.merges, "encoder": self.encoder}

    def save(self, folder: Path, prefix: str = "") -> dict[str, Any]:
        merges, encoder = folder / f"{prefix}{MERGES_FILE}", folder / f"{prefix}{ENCODER_FILE}"
        merges.write_bytes(f"#version: 0.2\n{self.merges}\n".encode())
        if not self.encoder:
            return {"bpe": "gpt2_pieces", "gpt2_vocab_bpe": str(merges)}
        encoder.write_bytes(self.encoder.encode())
        return {"bpe": self.name, "gpt2_vocab_bpe": str(merges), "gpt2_encoder_json": str(encoder)}

    def encode(self, text: str) -> list[str]:
        return [self._token_of[piece] for piece in self._tokenizer.encode(text).tokens]

    def decode(self, tokens: Sequence[str]) -> str:
        text = self._tokenizer.decoder.decode(list(map(self.piece, tokens)))
        # A translation must stay one field of one line.
        return " ".join(text.replace("\t", " ").splitlines()).strip()

    def foreign(self, symbols: Sequence[str]) -> set[str]:
        return set(symbols) - self._piece_of.keys()

    def piece(self, token: str) -> str:
        """Return a token's piece. Any other symbol, such as <unk>, is returned unchanged."""
        return self._piece_of.get(token, token)

    def pieces(self) -> list[str]:
        return list(dict.fromkeys([*_byte_symbols(), *self.merges.replace(" ", "").split("\n")]))

    def tokenizer(self, pieces: Sequence[str]) -> Any:
        """Return a `tokenizers.Tokenizer` that produces only `pieces`, numbered in order."""
        tokenizers, ids = _library(), {piece: index for index, piece in enumerate(pieces)}
        pairs = (tuple(line.split(" ")) for line in self.merges.split("\n"))
        merges = [pair for pair in pairs if all(part in ids for part in (*pair, "".join(pair)))]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        return tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        return self.tokenizer(self.pieces())

    @cached_property
    def _token_of(self) -> dict[str, str]:
        if not self.encoder:
            return {piece: piece for piece in self.pieces()}
        return {piece: str(number) for piece, number in json.loads(self.encoder).items()}

    @cached_property
    def _piece_of(self) -> dict[str, str]:
        return {token: piece for piece, token in self._token_of.items()}


def _library() -> Any:
    return import_extra("tokenizers", "GPT-2's byte-level BPE")


def _byte_symbols() -> list[str]:
    """Return the character that stands for each byte, in the order of GPT-2's numbers."""
    return sorted(_library().pre_tokenizers.ByteLevel.alphabet())

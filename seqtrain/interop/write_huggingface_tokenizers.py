"""The tokenizer of an export to transformers: the class of the model's family, where that can
split and number text as we do, and otherwise one that can.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from seqtrain.errors import import_extra
from seqtrain.interop.common import inexpressible, write_json
from seqtrain.interop.languages import write_languages
from seqtrain.interop.read_huggingface_tokenizers import (
    M2M100_LANGUAGES,
    MBART_LANGUAGES,
    OWN_SETTINGS,
    SENTENCEPIECE_FILE,
)
from seqtrain.text.byte_bpe import ByteBpe
from seqtrain.text.dictionary import FAIRSEQ_IDS, SPECIAL_SYMBOLS, Dictionary
from seqtrain.text.languages import (
    BARE_SPELLING,
    M2M100_PLACEMENT,
    MARIAN_SPELLING,
    MBART_PLACEMENT,
    OLD_NLLB_PLACEMENT,
    SPELLINGS,
    Languages,
    Slot,
    TokenPlacement,
)
from seqtrain.text.tokenizer import SentencePiece
from seqtrain.text.tokenizer_json import fits_json, is_bpe, sentencepiece_as_tokenizer
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_CLASS_BY_PLACEMENT_AND_BPE = {
    (M2M100_PLACEMENT, True): "Nllb",
    (OLD_NLLB_PLACEMENT, True): "Nllb",
    (M2M100_PLACEMENT, False): "MBart50",
    (MBART_PLACEMENT, False): "MBart",
}


def write_tokenizer(vocabulary: Vocabulary, symbols: list[str], limit: int, folder: Path) -> None:
    """`symbols` are those of both sides, by id."""
    target, places = vocabulary.target, vocabulary.placement
    config: dict[str, Any] = {
        **({} if target.bos == target.eos else {"bos_token": target.symbols[target.bos]}),
        "pad_token": target.symbols[target.pad],
        "eos_token": target.symbols[target.eos],
        "unk_token": target.symbols[target.unk],
        "model_max_length": limit,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": True,  # or it would find a marker inside of a<pad>b
        "model_input_names": ["input_ids", "attention_mask"],
    }
    own: dict[str, Any] = {"tags": vocabulary.tags} if vocabulary.tags else {}
    if kind := _class_with_languages(vocabulary):
        settings, spelling = _write_with_languages(kind, vocabulary, symbols, folder)
        before_source: tuple[Slot, ...] = ()
    else:
        settings, spelling = _write_without_languages(vocabulary, symbols, folder), MARIAN_SPELLING
        before_source = places.before_source
        own |= {"languages": vocabulary.languages.to_state()} if vocabulary.languages else {}
    if own:
        config[OWN_SETTINGS] = {"version": 1, **own}
    write_json(folder / "tokenizer_config.json", config | settings)
    of_target = tuple(slot for slot in places.decoder_start if slot != "eos")
    write_languages(vocabulary, TokenPlacement(before_source, (), of_target), spelling, folder)


def _class_with_languages(vocabulary: Vocabulary) -> str | None:
    """One of those that have a `src_lang`, and place its token themselves."""
    languages, stage = vocabulary.languages, vocabulary.source_tokenizer.subwords
    if languages is None or not isinstance(stage, SentencePiece) or vocabulary.source_bos:
        return None
    is_joint = (
        vocabulary.source == vocabulary.target and stage == vocabulary.target_tokenizer.subwords
    )
    if not is_joint or vocabulary.target.special_ids != FAIRSEQ_IDS:
        return None
    if _is_numbered_as_m2m100(languages, vocabulary.target):
        return "M2M100"
    kind = _CLASS_BY_PLACEMENT_AND_BPE.get((languages.placement, is_bpe(stage)))
    if kind == "MBart50" and set(languages.names).isdisjoint(MBART_LANGUAGES[kind].split()):
        return None  # it would number the pieces anew
    return kind if fits_json(stage) else None


def _is_numbered_as_m2m100(languages: Languages, dictionary: Dictionary) -> bool:
    """Its class has a fixed list of languages, whose tokens follow the last piece."""
    return (
        (languages.placement, languages.spelling) == (M2M100_PLACEMENT, SPELLINGS["multilingual"])
        and list(languages.names) == M2M100_LANGUAGES["m2m100"].split()
        and dictionary.words[-len(languages.names) :] == languages.symbols
    )


def _write_with_languages(
    kind: str, vocabulary: Vocabulary, symbols: list[str], folder: Path
) -> tuple[dict[str, Any], str]:
    """Returns its settings, and its spelling of a language's token."""
    languages, stage = vocabulary.languages, vocabulary.source_tokenizer.subwords
    assert languages is not None and isinstance(stage, SentencePiece)
    spelling = languages.spelling
    if all("_" in name and name not in vocabulary.target for name in languages.names):
        spelling = BARE_SPELLING  # fairseq's [de_DE] is transformers' de_DE
    tokens = {languages.token(name): spelling.format(name) for name in languages.names}
    symbols = [tokens.get(symbol, symbol) for symbol in symbols]
    settings: dict[str, Any] = {
        "tokenizer_class": f"{kind}Tokenizer",
        "additional_special_tokens": list(tokens.values()),
    }
    source, target = map(languages.own_name, (vocabulary.source_lang, vocabulary.target_lang))
    if kind == "M2M100":
        pieces = symbols[: symbols.index(languages.symbols[0])]
        write_json(folder / "vocab.json", {piece: index for index, piece in enumerate(pieces)})
        (folder / SENTENCEPIECE_FILE).write_bytes(stage.model)
    else:
        tokenizer = sentencepiece_as_tokenizer(stage, symbols)
        tokenizer.add_special_tokens([*SPECIAL_SYMBOLS, *tokens.values()])
        tokenizer.save(str(folder / "tokenizer.json"))
        _warn_of_missing_pieces(stage.pieces(), symbols)
        source, target = spelling.format(source), spelling.format(target)
        if spelling != BARE_SPELLING:
            logger.warning(
                f"the tokenizer is a {kind}Tokenizer, whose src_lang is such as {source}"
            )
    if languages.placement == OLD_NLLB_PLACEMENT:
        settings["legacy_behaviour"] = True
    if kind == "MBart50" and source not in MBART_LANGUAGES[kind].split():
        logger.warning(
            f"MBart50Tokenizer cannot start with {source}: set src_lang once it is loaded"
        )
        settings["tgt_lang"] = target
    elif source != target:
        settings |= {"src_lang": source, "tgt_lang": target}
    return settings, spelling


def _write_without_languages(
    vocabulary: Vocabulary, symbols: list[str], folder: Path
) -> dict[str, Any]:
    """A tokenizer that takes any language token in the text. Returns its settings."""
    if vocabulary.placement.after_source != ("eos",):
        setting = "language token after the source"
        raise inexpressible("transformers", setting, "--format ctranslate2 can.")
    languages, stage = vocabulary.languages, vocabulary.source_tokenizer.subwords
    # Marian's class finds a language token in a text only in its own spelling.
    respelled = {}
    if languages is not None:
        respelled = {languages.token(n): MARIAN_SPELLING.format(n) for n in languages.names}
    symbols = [respelled.get(symbol, symbol) for symbol in symbols]
    settings: dict[str, Any] = {
        "source_lang": vocabulary.source_lang,
        "target_lang": vocabulary.target_lang,
    }
    if respelled:  # so that skip_special_tokens drops them
        settings["additional_special_tokens"] = list(respelled.values())
    if isinstance(stage, SentencePiece) and not vocabulary.source_bos:
        return settings | _write_marian(vocabulary, stage.model, symbols, folder)
    tokenizers = import_extra("tokenizers", "--format hf")
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stage, ByteBpe):
        tokenizer = byte_bpe_tokenizer(stage, symbols)
        tokenizer.add_special_tokens(
            [tokenizers.AddedToken(token, rstrip=True) for token in respelled.values()]
        )
        settings["split_special_tokens"] = not respelled
        if vocabulary.source_bos:
            settings["tokenizer_class"] = "BartTokenizer"
    elif isinstance(stage, SentencePiece):
        tokenizer = sentencepiece_as_tokenizer(stage, symbols)
        settings["split_special_tokens"] = not respelled
    else:
        ids = {symbol: index for index, symbol in enumerate(symbols)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
        white_space = tokenizers.Regex(r"[\s\x1c-\x1f]+")  # that of str.split
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(white_space, "removed")
    first = "<s> " if vocabulary.source_bos else ""
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{first}$A </s>",
        pair=f"{first}$A $B </s>",
        special_tokens=[(m, vocabulary.target.index(m)) for m in (*first.split(), "</s>")],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return settings


def _write_marian(
    vocabulary: Vocabulary, pieces: bytes, symbols: Sequence[str], folder: Path
) -> dict[str, Any]:
    """Marian's class runs the SentencePiece model itself, and then looks pieces up, as we do."""
    settings: dict[str, Any] = {"tokenizer_class": "MarianTokenizer"}
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    write_json(folder / "vocab.json", ids)
    (folder / "source.spm").write_bytes(pieces)
    target_pieces = vocabulary.target_tokenizer.sentencepiece_model or pieces
    (folder / "target.spm").write_bytes(target_pieces)
    if target_pieces != pieces:
        settings["separate_vocabs"] = True  # or it would decode with the source's model
        write_json(folder / "target_vocab.json", ids)
    if "<s>" in ids:  # A model that came from that class has always been split so.
        logger.warning(
            "transformers' MarianTokenizer differs from seqtrain in two cases: it takes >>xx<< at "
            "the very start of a text for one token, and it writes the character U+2581 as a space"
        )
    return settings


def byte_bpe_tokenizer(stage: ByteBpe, symbols: Sequence[str]) -> Any:
    """A `tokenizers.Tokenizer`, whose tokens are pieces even where ours are their numbers."""
    pieces = list(map(stage.piece, symbols))
    _warn_of_missing_pieces(stage.pieces(), pieces)
    return stage.tokenizer(pieces)


def _warn_of_missing_pieces(pieces: Collection[str], symbols: Collection[str]) -> None:
    if missing := {*pieces} - {*symbols}:
        logger.warning(
            f"the dictionary lacks {len(missing)} of the tokenizer's pieces. seqtrain reads them "
            "as <unk>, and the export's tokenizer.json splits them further or drops them"
        )

"""The files from which AutoTokenizer gives our ids."""

from pathlib import Path
from typing import Any

from seqtrain.data.symbols import BOS, EOS, PAD, SPECIAL_SYMBOLS, UNK
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.export.parts import write_json

_ROLES = {"bos_token": BOS, "pad_token": PAD, "eos_token": EOS, "unk_token": UNK}


def write_tokenizer(vocabulary: Vocabulary, symbols: list[str], limit: int, folder: Path) -> None:
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    config: dict[str, Any] = {role: SPECIAL_SYMBOLS[index] for role, index in _ROLES.items()}
    config |= {
        "model_max_length": limit,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    pieces = vocabulary.source_codec.sentencepiece_model
    if pieces is None:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(folder / "tokenizer.json", _whitespace_tokenizer(ids))
    else:
        # Marian's class runs the SentencePiece model itself, and then looks pieces up, as we do.
        config["tokenizer_class"] = "MarianTokenizer"
        config |= {"source_lang": vocabulary.source_lang, "target_lang": vocabulary.target_lang}
        write_json(folder / "vocab.json", ids)
        (folder / "source.spm").write_bytes(pieces)
        (folder / "target.spm").write_bytes(vocabulary.target_codec.sentencepiece_model or pieces)
    write_json(folder / "tokenizer_config.json", config)


def _whitespace_tokenizer(ids: dict[str, int]) -> dict[str, Any]:
    """In the format of the tokenizers library: split, look up, and append the end marker."""
    marker = SPECIAL_SYMBOLS[EOS]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": marker, "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": SPECIAL_SYMBOLS[UNK]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, second, end],
            "special_tokens": {marker: {"id": marker, "ids": [EOS], "tokens": [marker]}},
        },
    }

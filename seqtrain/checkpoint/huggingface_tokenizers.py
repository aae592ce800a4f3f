"""The vocabulary of a transformers model: its ids, its subwords and the tokens around a text.

These follow from the tokenizer's class, which need not be of the model's family.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtrain.data.byte_bpe import ByteBpe
from seqtrain.data.dictionary import SPECIAL_SYMBOLS, Dictionary
from seqtrain.data.languages import (
    BARE_SPELLING,
    M2M100_PLACEMENT,
    MARIAN_SPELLING,
    MBART_PLACEMENT,
    OLD_NLLB_PLACEMENT,
    SPELLINGS,
    Languages,
    TokenPlacement,
)
from seqtrain.data.tokenizer import SentencePiece, Tokenizer
from seqtrain.data.tokenizer_json import sentencepiece_from_json
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError, cause_of

SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "target_vocab.json",
    "merges.txt",
    "source.spm",
    "target.spm",
    SENTENCEPIECE_FILE,
)

# The tokenizers' classes number these languages in this order, and their files need not list them.
M2M100_LANGUAGES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu
        ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr
        ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk
        ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}
_MBART_25 = """
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV
    my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN
"""
MBART_LANGUAGES = {
    "MBart": _MBART_25,
    "MBart50": f"""{_MBART_25}
        af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF
        pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
    """,
}

_CLASS_BY_MODEL_TYPE = {"marian": "Marian", "m2m_100": "M2M100", "mbart": "MBart", "bart": "Bart"}
_MASK = "<mask>"


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    remedy = "Download or copy all of the model's files, those of its tokenizer too."
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read: {cause_of(error)}.", remedy, path) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is no JSON ({error}).", remedy, path) from None
    if not isinstance(content, dict):
        raise InputError("this is no JSON object.", remedy, path)
    return content


def read_vocabulary(folder: Path, config: Mapping[str, Any], rows: tuple[int, int]) -> Vocabulary:
    """`config` is the model's, with its generation settings; `rows` are those of its two tables."""
    files = _TokenizerFiles(folder, config, rows)
    readers = {
        "Marian": files.marian,
        "M2M100": files.m2m100,
        "Nllb": files.nllb,
        "MBart": files.mbart,
        "MBart50": files.mbart,
        "Bart": files.bart,
        "Roberta": files.bart,
        "PreTrained": files.generic,
        "TokenizersBackend": files.generic,
    }
    if files.kind not in readers:
        raise InputError(
            f"seqtrain lacks this model's tokenizer, {files.class_name}.",
            "It reads those of Marian, M2M100, NLLB, mBART, mBART-50 and BART.",
            folder,
        )
    return readers[files.kind]()


class _TokenizerFiles:
    def __init__(self, folder: Path, config: Mapping[str, Any], rows: tuple[int, int]) -> None:
        self._folder, self._config, self._rows = folder, config, rows
        self._settings = self._optional("special_tokens_map.json")
        self._settings |= {
            k: v for k, v in self._optional("tokenizer_config.json").items() if v is not None
        }
        self._json = self._optional("tokenizer.json")
        usual = _CLASS_BY_MODEL_TYPE.get(config["model_type"], config["model_type"])
        if usual == "M2M100" and not (folder / "vocab.json").exists():
            usual = "Nllb"
        self.class_name = str(
            self._settings.get("tokenizer_class")
            or config.get("tokenizer_class")
            or f"{usual}Tokenizer"
        )
        self.kind = re.sub("Tokenizer(Fast)?$", "", self.class_name)

    def marian(self) -> Vocabulary:
        source_ids = target_ids = read_json(self._folder / "vocab.json") | self._added_ids()
        if self._settings.get("separate_vocabs"):
            target_ids = read_json(self._folder / "target_vocab.json")
        source, target = (
            SentencePiece.load(self._folder / f"{s}.spm") for s in ("source", "target")
        )
        vocabulary = replace(
            self._bilingual(source_ids, target_ids, Tokenizer(subwords=source)),
            target_tokenizer=Tokenizer(subwords=target),
        )
        tokens = (re.fullmatch(MARIAN_SPELLING.format(r"(\w+)"), symbol) for symbol in source_ids)
        names = tuple(token[1] for token in tokens if token)
        if not names:
            return vocabulary
        directions = tuple((vocabulary.source_lang, name) for name in names)
        languages = Languages(names, MARIAN_SPELLING, TokenPlacement(("tgt",)), directions)
        return replace(vocabulary, languages=languages).in_direction(*directions[0])

    def m2m100(self) -> Vocabulary:
        ids, spelling = read_json(self._folder / "vocab.json"), SPELLINGS["multilingual"]
        names = M2M100_LANGUAGES[self._settings.get("language_codes", "m2m100")].split()
        of_languages = {spelling.format(name): i for i, name in enumerate(names, len(ids))}
        return self._multilingual(
            ids | self._added_ids() | of_languages,
            SentencePiece.load(self._folder / SENTENCEPIECE_FILE),
            Languages(tuple(names), spelling, M2M100_PLACEMENT),
        )

    def nllb(self) -> Vocabulary:
        is_old = self._settings.get("legacy_behaviour")
        return self._with_bare_codes([], OLD_NLLB_PLACEMENT if is_old else M2M100_PLACEMENT)

    def mbart(self) -> Vocabulary:
        placement = MBART_PLACEMENT if self.kind == "MBart" else M2M100_PLACEMENT
        return self._with_bare_codes(MBART_LANGUAGES[self.kind].split(), placement)

    def bart(self) -> Vocabulary:
        if self._settings.get("add_prefix_space"):
            raise InputError("seqtrain lacks this tokenizer's add_prefix_space.", path=self._folder)
        if self._json:
            ids, merges = self._json_ids(), self._json["model"]["merges"]
            stage = ByteBpe("\n".join(m if isinstance(m, str) else " ".join(m) for m in merges))
        else:
            ids = read_json(self._folder / "vocab.json") | self._added_ids()
            stage = ByteBpe.load(self._folder / "merges.txt")
        vocabulary = self._bilingual(ids, ids, Tokenizer(subwords=stage))
        return replace(vocabulary, source_bos=True)

    def generic(self) -> Vocabulary:
        """A tokenizer.json without a class of its own, as our exports have."""
        content, ids = read_json(self._folder / "tokenizer.json"), self._json_ids()
        steps = [content["pre_tokenizer"], *content["pre_tokenizer"].get("pretokenizers", ())]
        kinds = {step["type"] for step in steps}
        if content["model"]["type"] == "WordLevel" and kinds <= {"Split", "WhitespaceSplit"}:
            return self._bilingual(ids, ids, Tokenizer())
        if "ByteLevel" in kinds:
            return self._bilingual(ids, ids, self.bart().source_tokenizer)
        if "Metaspace" not in kinds:
            problem = "seqtrain lacks this kind of tokenizer."
            remedy = "It reads SentencePiece models, byte-level BPE and whole words."
            raise InputError(problem, remedy, self._folder / "tokenizer.json")
        if stored := self._settings.get("seqtrain_languages"):
            return self._multilingual(ids, self._sentencepiece(), Languages.from_state(stored))
        return self._bilingual(ids, ids, Tokenizer(subwords=self._sentencepiece()))

    def _with_bare_codes(self, built_in: Sequence[str], placement: TokenPlacement) -> Vocabulary:
        """NLLB and mBART: fairseq's special ids, the other pieces, the languages and a mask."""
        listed = self._settings.get("extra_special_tokens") or self._settings.get(
            "additional_special_tokens", ()
        )
        special = [token for token in self._json.get("added_tokens", ()) if token["special"]]
        names = [*built_in, *map(_content, [*listed, *special])]
        names = [name for name in dict.fromkeys(names) if name not in (*SPECIAL_SYMBOLS, _MASK)]
        stage = self._sentencepiece()
        if self._json:
            ids = self._json_ids()
        else:
            symbols = dict.fromkeys(
                [*SPECIAL_SYMBOLS, *stage.pieces(), *(built_in or names), _MASK]
            )
            ids = {symbol: index for index, symbol in enumerate(symbols)}
        ids |= self._added_ids()
        languages = Languages(
            tuple(name for name in names if name in ids), BARE_SPELLING, placement
        )
        return self._multilingual(ids, stage, languages)

    def _bilingual(
        self, source_ids: Mapping[str, int], target_ids: Mapping[str, int], tokenizer: Tokenizer
    ) -> Vocabulary:
        source = target = self._dictionary(source_ids, self._rows[0])
        if target_ids is not source_ids:
            target = self._dictionary(target_ids, self._rows[1])
        if self._config.get("eos_token_id", target.eos) not in (target.eos, [target.eos]):
            problem = "this model's eos_token_id is not the id of its tokenizer's </s>."
            raise InputError(problem, "Use the tokenizer that it was trained with.", self._folder)
        start, forced = map(self._config.get, ("decoder_start_token_id", "forced_bos_token_id"))
        if start is None:
            start = target.pad if self._config["model_type"] == "marian" else target.eos
        return Vocabulary(
            _language_name(self._settings.get("source_lang"), "source"),
            _language_name(self._settings.get("target_lang"), "target"),
            source,
            target,
            tokenizer,
            tokenizer,
            (start,) if forced is None else (start, forced),
        )

    def _multilingual(
        self, ids: Mapping[str, int], stage: SentencePiece, languages: Languages
    ) -> Vocabulary:
        """A direction that the files name becomes the default."""
        vocabulary = self._bilingual(ids, ids, Tokenizer(subwords=stage))
        names = tuple(n for n in languages.names if languages.token(n) in vocabulary.target)
        if not names:
            problem = "this model's tokenizer names no languages."
            raise InputError(problem, "Add its tokenizer.json.", self._folder)
        by_id = {ids[languages.token(name)]: name for name in names}
        source = self._settings.get("src_lang")
        target = by_id.get(vocabulary.decoder_start[-1], self._settings.get("tgt_lang"))
        directions = ((source, target),) if source in names and target in names else ()
        languages = replace(languages, names=names, directions=languages.directions or directions)
        direction = directions[0] if directions else (names[0], names[0])
        return replace(vocabulary, languages=languages).in_direction(*direction)

    def _dictionary(self, ids: Mapping[str, int], rows: int) -> Dictionary:
        # bart-large-cnn's tokenizer has a mask, for which the model has no row.
        if extra := [symbol for symbol, index in ids.items() if index >= rows and symbol != _MASK]:
            raise InputError(
                f"the tokenizer gives {extra[0]!r} the id {ids[extra[0]]}, but the model has only "
                f"{rows} rows.",
                "Use the tokenizer that it was trained with.",
                self._folder,
            )
        return Dictionary.from_ids(ids, rows)

    def _sentencepiece(self) -> SentencePiece:
        """The model's own file, unless tokenizer.json has pieces that it lacks."""
        path = self._folder / SENTENCEPIECE_FILE
        if not self._json:
            return SentencePiece.load(path)
        rebuilt = sentencepiece_from_json(self._json, self._special_tokens())
        if path.exists():
            stored = SentencePiece.load(path)
            if {*stored.pieces(), *SPECIAL_SYMBOLS}.issuperset(rebuilt.pieces()):
                return stored
        return rebuilt

    def _special_tokens(self) -> Iterable[str]:
        special = (token["content"] for token in self._json["added_tokens"] if token["special"])
        return {*special, *SPECIAL_SYMBOLS, _MASK, *MBART_LANGUAGES.get(self.kind, "").split()}

    def _json_ids(self) -> dict[str, int]:
        ids = self._json["model"]["vocab"]
        if isinstance(ids, list):
            ids = {piece: index for index, (piece, _) in enumerate(ids)}
        return ids | {token["content"]: token["id"] for token in self._json["added_tokens"]}

    def _added_ids(self) -> dict[str, int]:
        added = self._settings.get("added_tokens_decoder", {})
        return self._optional("added_tokens.json") | {
            t["content"]: int(i) for i, t in added.items()
        }

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name, optional=True)


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _language_name(stored: Any, default: str) -> str:
    return stored if isinstance(stored, str) and re.fullmatch(r"[\w+-]+", stored) else default

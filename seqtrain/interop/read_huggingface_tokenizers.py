"""The vocabulary of a transformers model: its ids, its subwords and the tokens around a text.

These follow from the tokenizer's class, which need not be of the model's family.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtrain.errors import InputError, cause_of
from seqtrain.text.byte_bpe import ByteBpe
from seqtrain.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from seqtrain.text.languages import (
    BARE_SPELLING,
    M2M100_PLACEMENT,
    MARIAN_SPELLING,
    MBART_PLACEMENT,
    OLD_NLLB_PLACEMENT,
    SPELLINGS,
    Languages,
    TokenPlacement,
)
from seqtrain.text.tokenizer import SENTENCEPIECE_MODEL, SentencePiece, Tokenizer
from seqtrain.text.tokenizer_json import sentencepiece_from_json
from seqtrain.text.vocabulary import Vocabulary

SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
OWN_SETTINGS = "seqtrain"
"""In an export's tokenizer_config.json: what transformers has no setting for."""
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
    SENTENCEPIECE_MODEL,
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
    return files.with_own_settings(readers[files.kind]())


class _TokenizerFiles:
    def __init__(self, folder: Path, config: Mapping[str, Any], rows: tuple[int, int]) -> None:
        self._folder, self._config, self._rows = folder, config, rows
        self._settings = self._optional("special_tokens_map.json")
        self._settings |= {
            k: v for k, v in self._optional("tokenizer_config.json").items() if v is not None
        }
        self._json, self._own = (
            self._optional("tokenizer.json"),
            self._settings.get(OWN_SETTINGS, {}),
        )
        usual = _CLASS_BY_MODEL_TYPE.get(config["model_type"], config["model_type"])
        if usual == "M2M100" and not (folder / "vocab.json").exists():
            usual = "Nllb"
        self.class_name = str(
            self._settings.get("tokenizer_class")
            or config.get("tokenizer_class")
            or f"{usual}Tokenizer"
        )
        self.kind = re.sub("Tokenizer(Fast)?$", "", self.class_name)

    def with_own_settings(self, vocabulary: Vocabulary) -> Vocabulary:
        """An export spells language tokens as Marian does, wherever they stand."""
        own = self._own
        if own.get("version", 1) > 1:
            raise InputError("a later seqtrain exported this.", "Upgrade seqtrain.", self._folder)
        if "languages" in own:
            languages = Languages.from_state(own["languages"])
            tokens = {MARIAN_SPELLING.format(n): languages.token(n) for n in languages.names}
            source, target = (
                Dictionary(((tokens.get(s, s), n) for s, n in each.entries), each.special_ids)
                for each in (vocabulary.source, vocabulary.target)
            )
            vocabulary = replace(vocabulary, source=source, target=target, languages=languages)
            vocabulary = vocabulary.in_direction(
                self._settings["source_lang"], self._settings["target_lang"]
            )
        return vocabulary.with_tags(own.get("tags", ()))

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
        names = _names_in(source_ids, MARIAN_SPELLING)
        if not names or "languages" in self._own:
            return vocabulary
        directions = tuple((vocabulary.source_lang, name) for name in names)
        languages = Languages(names, MARIAN_SPELLING, TokenPlacement(("tgt",)), directions)
        return replace(vocabulary, languages=languages).in_direction(*directions[0])

    def m2m100(self) -> Vocabulary:
        ids, spelling = read_json(self._folder / "vocab.json"), SPELLINGS["multilingual"]
        names = M2M100_LANGUAGES[self._settings.get("language_codes", "m2m100")].split()
        of_languages = {spelling.format(name): i for i, name in enumerate(names, len(ids))}
        ids |= self._added_ids() | of_languages
        names += [n for n in _names_in(self._added_ids(), spelling) if n not in names]
        return self._multilingual(
            ids,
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
        vocabulary = self._bilingual(ids, ids, self._generic_tokenizer(content))
        first = content["post_processor"]["single"][0].get("SpecialToken", {}).get("id")
        return replace(vocabulary, source_bos=first == "<s>")

    def _generic_tokenizer(self, content: Mapping[str, Any]) -> Tokenizer:
        steps = [content["pre_tokenizer"], *content["pre_tokenizer"].get("pretokenizers", ())]
        kinds = {step["type"] for step in steps}
        if content["model"]["type"] == "WordLevel" and kinds <= {"Split", "WhitespaceSplit"}:
            return Tokenizer()
        if "ByteLevel" in kinds:
            return self.bart().source_tokenizer
        if "Metaspace" not in kinds:
            problem = "seqtrain lacks this kind of tokenizer."
            remedy = "It reads SentencePiece models, byte-level BPE and whole words."
            raise InputError(problem, remedy, self._folder / "tokenizer.json")
        return Tokenizer(subwords=self._sentencepiece())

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
        tokens = [name for name in names if name in ids]
        for spelling in (*SPELLINGS.values(), BARE_SPELLING):  # the first are those of exports
            if len(found := _names_in(tokens, spelling)) == len(tokens):
                break
        return self._multilingual(ids, stage, Languages(found, spelling, placement))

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
        by_token = {languages.token(name): name for name in names}
        source, target = (
            by_token.get(code, code)
            for code in (self._settings.get("src_lang", ""), self._settings.get("tgt_lang", ""))
        )
        target = by_id.get(vocabulary.decoder_start[-1], target)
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
        for each in filter(Path.exists, (path, self._folder / SENTENCEPIECE_MODEL)):
            stored = SentencePiece.load(each)
            if {*stored.pieces(), *SPECIAL_SYMBOLS}.issuperset(rebuilt.pieces()):
                return stored
        return rebuilt

    def _special_tokens(self) -> set[str]:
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


def _names_in(symbols: Iterable[str], spelling: str) -> tuple[str, ...]:
    """The languages of those symbols that have this spelling."""
    token = re.compile(r"([\w-]+)".join(map(re.escape, spelling.split("{}"))))
    return tuple(match[1] for match in map(token.fullmatch, symbols) if match)


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _language_name(stored: Any, default: str) -> str:
    return stored if isinstance(stored, str) and re.fullmatch(r"[\w+-]+", stored) else default

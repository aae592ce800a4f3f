"""Text that a tokenizer could change: many scripts, joiners, emoji, symbols and markers."""

from hypothesis import strategies as st

SENTENCES = [
    "你好，你来吗？",
    "约10⁶个细胞",
    "1½小时",
    "ｶﾀｶﾅとＡＢＣ、㈱ ①…",
    "می\u200cخواهم ﷲ \u200fשָׁלוֹם",
    "ශ්\u200dරී क्\u200dष \u095b",
    "น้ำ ทำ\u200bงาน",
    "한국어 ㅋㅋ \uf900",
    "Tiếng Việt ﬁn™ 5 µm \u212b x²",
    "👩\u200d👩\u200d👧 ❤\ufe0f 🇩🇪 1\ufe0f\u20e3",
    "soft\u00adhyphen a\ufeffb \ufffd \x01\x7f",
    "▁ a▁b ▁▁▂▅ \ufdd0\ufdd1",
    "<s> a</s>b <pad> <unk> </s> <0x41> <0xE2><0x96><0x81> @@ madeupword0000",
]
_FRAGMENTS = [
    *(word for sentence in SENTENCES for word in sentence.split()),
    *" \t\x1f\x85\u00a0\u2028\u3000",
    *("e\u0301", "a\u0302\u0323", "\u1112\u1161\u11ab", "か\u3099", "\u0301", "\0"),
]
TEXTS = st.lists(
    st.sampled_from(_FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=10
).map("".join)

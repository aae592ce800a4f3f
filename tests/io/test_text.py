import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.errors import InputError
from seqtrain.io.text import MAX_LINE_CHARACTERS, read_lines

COMPRESSORS = [
    gzip.compress,
    lambda b: lzma.compress(b, preset=0),
    bz2.compress,
    zstandard.compress,
]
LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\x1a\ufeff")))


class Trickle:
    """Gives one prepared chunk for each read, as a pipe does."""

    def __init__(self, chunks):
        self.chunks = list(chunks)

    def read(self, _size):
        return self.chunks.pop(0) if self.chunks else b""


def lines_of(content, encoding=None):
    return list(read_lines(io.BytesIO(content), "f", encoding))


@given(
    LINES,
    st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from([bytes, *COMPRESSORS]),
    st.integers(1, 40),
    st.booleans(),
)
def test_the_way_a_file_is_saved_or_arrives_changes_nothing(lines, end, code, pack, size, ended):
    lines = [*lines, "last"]
    content = pack((end.join(lines) + end * ended).encode(code))
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    assert list(read_lines(Trickle(chunks), "f")) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        *("a b\nc\n", "да нет\nдом\n", "你好\n世界\n", "word", "да\n", "오늘\n", "a\r\n", "上\n"),
        *("ਅੱਜ ਮੌਸਮ ਚੰਗਾ ਹੈ\n" * 50, ("วันนี้อากาศดีมาก" * 6 + "\n") * 50),
    ],
    ids=lambda text: text[:4],
)
def test_utf16_without_a_mark_needs_the_flag(encoding, text):
    assert lines_of(text.encode(encoding), encoding) == text.splitlines()
    with pytest.raises(InputError, match=r"without a byte order mark.\n.*--encoding utf-16-le"):
        lines_of(text.encode(encoding))


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_flag(marked):
    assert lines_of("größer\n".encode(marked), "cp1252") == ["größer"]


def test_only_a_real_line_end_ends_a_line():
    assert lines_of("a\u2028b\x85c\x0cde\rf\ng\n".encode()) == ["a\u2028b\x85c\x0cde f", "g"]
    assert lines_of(b"classic\rMac\r") == ["classic", "Mac"]


@pytest.mark.parametrize("first", [b"a\n", b"\n"])
def test_a_line_is_given_before_more_arrives(first):
    stream = Trickle([first, b"b\n"])
    assert next(read_lines(stream, "f")) == first.decode().strip()
    assert stream.chunks == [b"b\n"]


@pytest.mark.parametrize("pack", COMPRESSORS)
def test_joined_compressed_files_are_read_to_the_end(pack):
    assert lines_of(pack(b"a\n") + pack(b"b\n")) == ["a", "b"]


@given(st.sampled_from(COMPRESSORS), st.data())
def test_a_truncated_compressed_file_is_refused(pack, data):
    content = pack(b"".join(b"line %d\n" % n for n in range(100)))
    with pytest.raises(InputError, match="damaged or cut short"):
        lines_of(content[: data.draw(st.integers(10, len(content) - 1))])


@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"]), st.binary())
def test_any_bytes_give_clean_lines_or_a_message(start, rest):
    try:
        assert not set("".join(lines_of(start + rest))) & set("\r\n")
    except InputError as error:
        assert error.path == "f"


def test_a_bad_byte_is_placed_far_into_a_file():
    with pytest.raises(InputError, match=r"f, line 100001: this is not UTF-8 \(byte 0xe9"):
        lines_of("größer\n".encode() * 100_000 + b"caf\xe9 noir\n")


def test_an_endless_line_is_refused_without_reading_it_all():
    stream = Trickle([b"ok\n"] + [b"x" * (MAX_LINE_CHARACTERS // 4)] * 100)
    with pytest.raises(InputError, match="line 2: the line is longer"):
        list(read_lines(stream, "f"))
    assert len(stream.chunks) > 90


def test_the_wrong_kind_of_file_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "book", "w") as book:
        book.writestr("[Content_Types].xml", "")
    with tarfile.open(tmp_path / "bundle", "w:gz") as bundle:
        bundle.add(tmp_path / "book", "book")
    (tmp_path / "ids").write_bytes(b"\x05\0\x09\0\x02\0" * 50)
    expected = {"book": "spreadsheet", "bundle": "tar archive", "ids": "binary data"}
    for name, kind in {**expected, "": "folder", "typo": "no such file"}.items():
        with pytest.raises(InputError, match=kind):
            list(read_lines(tmp_path / name))


@pytest.mark.parametrize("suffix", ["", ".gz", ".xz", ".bz2", ".zst"])
@pytest.mark.parametrize("pack", [bytes, *COMPRESSORS])
def test_the_name_of_a_file_does_not_decide_its_compression(tmp_path, pack, suffix):
    (path := tmp_path / f"text{suffix}").write_bytes(pack(b"a\nb\n"))
    assert list(read_lines(path)) == ["a", "b"]


def test_what_xopen_misjudges_is_refused():
    frame = zstandard.compress(b"a\n")
    with pytest.raises(InputError, match="binary data"):  # pzstd starts with a skippable frame.
        lines_of(struct.pack("<3I", 0x184D2A50, 4, len(frame)) + frame)
    with pytest.raises(InputError, match="compressed data"):
        lines_of(b"BZh starts a bzip2 file\n")


@pytest.mark.parametrize("pack", [bytes, *COMPRESSORS])
def test_a_large_file_is_not_read_whole(pack):
    stream = Trickle([pack(b"a line of text\n" * 50_000)] * 20_000)
    assert next(read_lines(stream, "f")) == "a line of text"
    assert len(stream.chunks) > 19_000


@pytest.mark.parametrize(
    "line",
    [
        "BMW",
        "MZ bikes",
        "ID3 tags",
        "SQLite is small",
        "x" * 256 + "mustard",
        "\x1b[1mbold",
    ],
)
def test_text_that_resembles_a_file_signature_is_read(line):
    assert lines_of(f"{line}\n".encode()) == [line]


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "café"),
        ("shift_jis", "こんにちは世界"),
        ("gb18030", "你好世界"),
        ("cp1251", "да"),
    ],
)
@pytest.mark.parametrize("first", ["ok", "odd"])  # An even number of bytes could be UTF-16.
def test_another_encoding_is_read_by_name_and_never_guessed(encoding, line, first):
    content = f"{first}\n{line}\n".encode(encoding)
    assert lines_of(content, encoding) == [first, line]
    with pytest.raises(InputError, match="line 2: this is not UTF-8") as refusal:
        lines_of(content)
    assert "--encoding" in refusal.value.remedy


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_stray_zero_in_crawled_text_passes(encoding):
    lines = ["so\0 größer", *["das ist 😀😂🎉😀😂🎉"] * 400]
    assert lines_of("\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (("あ\n" * 100_000).encode("shift_jis") + b"\x82\n", "shift_jis"),
        (("\ufeff" + "あ\n" * 100_000).encode("utf-16-be") + b"\xdc\0\0\n", None),
    ],
    ids=["named", "detected"],
)
def test_a_bad_byte_is_placed_in_a_multibyte_encoding(content, encoding):
    with pytest.raises(InputError, match=r"line 100001: this is not (SHIFT_JIS|UTF-16)"):
        lines_of(content, encoding)


def test_unicode_that_is_read_as_another_encoding_is_refused():
    assert lines_of("größer\n".encode("cp1252"), "cp1252") == ["größer"]
    with pytest.raises(InputError, match="f: this is UTF-8, and reading it as cp1252 would garble"):
        lines_of("größer\n".encode(), "cp1252")

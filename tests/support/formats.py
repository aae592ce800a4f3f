"""Writers of the files that people download, through each format's own library where it has one."""

import io
import zipfile
from xml.sax.saxutils import escape

from seqtrain.config.preprocess import CorpusOptions
from seqtrain.corpus.inputs import find_named
from seqtrain.corpus.rows import ReadContext


def read(name, source="en", target="de", **options):
    context = ReadContext(CorpusOptions(**options), source, target)
    blocks = (block for found in find_named(name, context) for block in found.blocks(context))
    return [pair for block in blocks for pair in zip(*block.sides, strict=True)]


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def archive(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return out.getvalue()


def opus(pairs, stem="Books.de-en", target="de"):
    sources, targets = zip(*pairs, strict=True)
    return archive(
        {
            "README": "Corpus Name: Books\n",
            "LICENSE": "Free.\n",
            f"{stem}.{target}": lines(targets),
            f"{stem}.en": lines(sources),
            f"{stem}.ids": "de/1.xml.gz\ten/1.xml.gz\ts1\ts1\n" * len(pairs),
            f"{stem}.xml": '<?xml version="1.0"?>\n<cesAlign version="1.0"/>\n',
        }
    )


def parquet(rows, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, out, **options)
    return out.getvalue()


def hugging_face(pairs):
    return parquet(
        [{"id": str(i), "translation": {"de": t, "en": s}} for i, (s, t) in enumerate(pairs)]
    )


def workbook(change=lambda book: None, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def tmx(units, languages=("en-US", "DE"), declared="UTF-8"):
    def variant(language, text):
        return f'<tuv xml:lang="{language}"><prop>note</prop><seg>{text}</seg></tuv>'

    body = "".join(f"<tu>{''.join(map(variant, languages, unit))}</tu>\n" for unit in units)
    head = f'<?xml version="1.0" encoding="{declared}"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    return f"{head}<tmx><body>\n{body}</body></tmx>\n"


def escaped(pairs):
    return [tuple(map(escape, pair)) for pair in pairs]


def _contents(units):
    """A unit is a pair, or its own markup."""
    both = "<source>{}</source><target>{}</target>"
    return [unit if isinstance(unit, str) else both.format(*unit) for unit in units]


def xliff_1(units, languages='source-language="en-US" target-language="de-DE"'):
    body = lines(f'<trans-unit id="u">{unit}</trans-unit>' for unit in _contents(units))
    return (
        '<?xml version="1.0"?>\n<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
        f"<file {languages}><body><group>\n{body}</group></body></file></xliff>\n"
    )


def xliff_2(units, extra=""):
    body = lines(f'<unit id="u">{extra}<segment>{u}</segment></unit>' for u in _contents(units))
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.1" srcLang="en" '
        f'trgLang="de">\n<file id="f">\n{body}</file></xliff>\n'
    )


def _segments(texts):
    return lines(f'<seg id="{i}">{text}</seg>' for i, text in enumerate(texts, 1) if text)


def sgml(kind, **versions):
    docs = "".join(
        f'<doc sysid="{name}" docid="a&b.1" genre="news">\n<p>\n{_segments(texts)}</p>\n</doc>\n'
        for name, texts in versions.items()
    )
    return f'<{kind}set setid="newstest" srclang="any">\n{docs}</{kind}set>\n'


def wmt_doc(sources, references=None, systems=None, attributes=""):
    parts = [f'<src lang="en"><p>\n{_segments(sources)}</p></src>']
    for tag, key, versions in (("ref", "translator", references), ("hyp", "system", systems)):
        for name, texts in (versions or {}).items():
            parts.append(f'<{tag} lang="de" {key}="{name}"><p>\n{_segments(texts)}</p></{tag}>')
    return f'<doc id="d" origlang="en" {attributes}>\n{lines(parts)}</doc>\n'


def wmt(*docs):
    head = "<?xml version='1.0' encoding='utf-8'?>\n<dataset id=\"wmttest\">"
    return f'{head}<collection id="general">\n{"".join(docs)}</collection></dataset>\n'


def wmt_pairs(pairs):
    return wmt(*(wmt_doc([source], {"A": [target]}) for source, target in pairs))

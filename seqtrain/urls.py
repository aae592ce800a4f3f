"""Finds URLs in text, and keeps their credentials out of whatever seqtrain prints or stores.

A setting holds its whole URL, since reading needs it. `redact` is applied where text leaves: in
errors, log records, the names of inputs, the metrics file, reports, trackers, config.toml and
checkpoints. urllib is no help here, because a URL may stand in a sentence, a list or a chain, and
a mistyped one must be redacted too.
"""

import logging
import re
from itertools import pairwise
from typing import Any, TypeVar

T = TypeVar("T")

MASK = "***"

# pathlib turns the two slashes into one.
_SCHEME = r"(?<![a-z0-9+])(?:[a-z][a-z0-9+]*://|(?:https?|s?ftp):/)"
_NEXT_URL = rf"(?:\w+::)*{_SCHEME}"
# Users leave characters such as / and @ unescaped in a password. It is not a port, and it reaches
# neither into the next URL nor beyond the end of a JSON string.
_PASSWORD = r':(?!\s|\d+(?:[/?]|[.,:]?\s))(?:(?!://|"[,:\]}]).)*?'
_LOGIN = rf'[^\s/?#:"\[]*(?:{_PASSWORD})?@(?![^\s/?@"]*@)'
_QUERY = rf'(?:(?![:,](?:/(?!/)|[.~]|{_NEXT_URL})|::)[^\s"\\#<>])*'
_URL = re.compile(
    rf"(?P<scheme>{_SCHEME})(?P<login>{_LOGIN})?"
    rf'(?P<place>(?:(?!{_SCHEME})(?:[^\s"?]| (?=[^\n"?]{{0,200}}\?[\w-]+=)))*)'
    rf"(?:\?(?P<query>{_QUERY})(?<![.,:;')\]]))?",
    re.IGNORECASE,
)
# Any other parameter may be a credential.
_PUBLIC_PARAMETER = re.compile(
    r"(alt|branch|config|dl|download|export|f|file|filename|format|generation|gid|id|inline|lang"
    r"|name|path|raw|ref|rev|revision|split|v|version|versionid)=.*|download|raw",
    re.IGNORECASE,
)
# These are known to grant access, and to say nothing about which file is meant.
_SIGNING_PARAMETER = re.compile(
    r"(x-amz-.*|x-goog-.*|.*(token|signature|secret|password)|(api|access)[-_]?key|awsaccesskeyid"
    r"|googleaccessid|key-pair-id|expires|policy|sig|s[eprtv]|spr|sk(oid|tid|[tesv]))=.*",
    re.IGNORECASE,
)


def redact(value: T) -> T:
    """Mask the credentials of every URL in a text, or in the texts of nested lists and mappings."""
    result: Any = value
    if isinstance(value, str) and ":/" in value:
        result = _URL.sub(_masked, value)
    elif isinstance(value, dict):
        result = {key: redact(item) for key, item in value.items()}
    elif type(value) in (list, tuple):
        result = type(result)(map(redact, result))
    return result


def redact_bytes(content: bytes) -> bytes:
    """Redact the content of a text file. JSON stays valid, and all other bytes stay as they are."""
    return redact(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def redact_quotations(text: str, url: str) -> str:
    """Redact a library's message about `url`, which may quote a credential without its URL."""
    text = redact(text)
    for match in _URL.finditer(url):
        login = match["login"][:-1] if _has_secret_login(match) else ""
        parameters = [p for p in _parameters(match) if not _PUBLIC_PARAMETER.fullmatch(p)]
        # A client may have cut the password at a character that should have been escaped.
        parts = [login, *re.split(r"[:/?#@]", login), *parameters]
        for part in filter(None, parts):
            text = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", MASK, text)
    return text


def is_redacted(url: str) -> bool:
    return any(
        match["login"] == f"{MASK}@" or any(p.startswith(MASK) for p in _parameters(match))
        for match in _URL.finditer(url)
    )


def unsigned(url: str) -> str:
    """Return what stays of a URL when its password or signature is renewed.

    Unlike `redact`, this keeps unknown parameters, which may choose the file. Never show it.
    """

    def strip(match: re.Match[str]) -> str:
        login = "" if _has_secret_login(match) else match["login"] or ""
        query = "&".join(p for p in _parameters(match) if not _SIGNING_PARAMETER.fullmatch(p))
        return f"{match['scheme']}{login}{match['place']}{'?' * bool(query)}{query}"

    return _URL.sub(strip, url)


def split_list(text: str, separator: str) -> list[str]:
    """Split A:B or A,B, but not within a URL's scheme, login, port, query or chain.

    Empty items are kept, as by str.split.
    """
    host = r"(?:\[[\w:.]*\]|[^/:,?]*)(?::\d+(?![^/?:,]))?"
    url = rf"{_NEXT_URL}(?:{_LOGIN})?{host}[^{separator}?]*(?:\?{_QUERY})?(?:::)?"
    matches = re.finditer(f"{url}|({separator})", text, re.IGNORECASE)
    cuts = [-1, *(match.start() for match in matches if match[1]), len(text)]
    return [text[start + 1 : end] for start, end in pairwise(cuts)]


def _masked(match: re.Match[str]) -> str:
    login = f"{MASK}@" if _has_secret_login(match) else match["login"] or ""
    parameters = _parameters(match)
    shown = list(filter(_PUBLIC_PARAMETER.fullmatch, parameters))
    # One mask stands for all, since the next signature may come with other parameters.
    query = "&".join(shown if shown == parameters else [*shown, MASK])
    # A public parameter may hold another URL.
    query = "" if match["query"] is None else f"?{redact(query)}"
    return f"{match['scheme']}{login}{match['place']}{query}"


def _has_secret_login(match: re.Match[str]) -> bool:
    """abfs://CONTAINER@ACCOUNT and github://OWNER:REPOSITORY@COMMIT only name a place."""
    scheme, login = match["scheme"].lower(), match["login"]
    return bool(login) and scheme != "github://" and (":" in login or scheme.startswith("http"))


def _parameters(match: re.Match[str]) -> list[str]:
    return list(filter(None, re.split("[&;]", match["query"] or "")))


def _redact_log_records() -> None:
    """Redact the package's records as they are made, since a program may have its own handlers."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).partition(".")[0] == "seqtrain":
            message = record.getMessage()
            if (redacted := redact(message)) != message:
                record.msg, record.args = redacted, ()
        return record

    logging.setLogRecordFactory(make_redacted_record)


_redact_log_records()

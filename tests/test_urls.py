import json
import logging
import pickle
from itertools import pairwise

import pytest

from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError
from seqtrain.urls import is_redacted, redact, redact_quotations, split_list, unsigned

SECRET = {
    "http://bob:S3CRET@127.0.0.1:8000/c.tsv": "http://***@127.0.0.1:8000/c.tsv",
    "HTTPS://S3CRET@host/c.tsv": "HTTPS://***@host/c.tsv",
    "https://S3CRET:x-oauth-basic@host/c": "https://***@host/c",
    "ftp://bob@mail.org:a@S3CRET@host/c": "ftp://***@host/c",
    "sftp://bob:my S3CRET, #1?@[::1]:22/c": "sftp://***@[::1]:22/c",
    "http://bob:1234@host": "http://***@host",
    "s3://KEY:S3/CRET+@bucket/a@b": "s3://***@bucket/a@b",
    "https://b/c?X-Amz-Credential=S3%2FCRET&X-Amz-Signature=S3CRET": "https://b/c?***",
    "https://b/a b c?generation=7&X-Goog-Signature=S3CRET": "https://b/a b c?generation=7&***",
    "https://b/c?se=2027-01-01T00:00:00Z&sig=S3/CRET=": "https://b/c?***",
    "https://b/c.zip?k=S3CRET&download=true#news": "https://b/c.zip?download=true&***#news",
    "https://b/c?S3CRET": "https://b/c?***",
    "https://b/c?next=https://d/e&token=S3CRET": "https://b/c?***",
    "az://box/c?sig=S3CRET": "az://box/c?***",
    "simplecache::https://bob:S3CRET@host/c": "simplecache::https://***@host/c",
    "zip://c.tsv::https://host/c.zip?token=S3CRET": "zip://c.tsv::https://host/c.zip?***",
}
PUBLIC = [
    "runs/a@b",
    "gs://bucket/a@b/c",
    "http://host:8000/a@b",
    "tcp://[::1]:29500",
    "https://host/c.tsv?download=true",
    "abfs://box@account.dfs.core.windows.net/c",
    "github://owner:repository@main/c.tsv",
    "hf://datasets/owner/name@main/c.tsv",
    "sftp://bob@host/c",
]
SENTENCES = ["{}", "{}: no such file.", "see ('{}', 'x'), or {}.", "Did you mean\n{}\n"]


@pytest.mark.parametrize("url", SECRET)
def test_s66_a_credential_is_masked_wherever_its_url_stands(url):
    shown = SECRET[url]
    for sentence in SENTENCES:
        assert redact(sentence.format(url, url)) == sentence.format(shown, shown)
    line = json.dumps({"a": "tcp://HOST:PORT", "b": [url], "c": "me@home"})
    assert redact(line) == line.replace(url, shown)
    assert redact(shown) == shown and is_redacted(shown) and not is_redacted(url)


@pytest.mark.parametrize("url", PUBLIC)
def test_a_url_without_credentials_stays(url):
    for text in (url, f"{url}: me@home has no access"):
        assert redact(text) == unsigned(text) == text


@pytest.mark.parametrize("separator", ":,")
def test_s66_a_list_is_split_between_its_urls_and_each_is_masked(separator):
    names = ["local", *SECRET, "/data/a", *PUBLIC]
    for pair in pairwise(names):
        joined = separator.join(pair)
        assert split_list(joined, separator) == list(pair)
        assert redact(joined) == separator.join(map(redact, pair))
    assert split_list(f"a{separator}{separator}b{separator}", separator) == ["a", "", "b", ""]


def test_s66_errors_and_a_programs_own_log_handlers_get_no_credential(caplog):
    url = "http://bob:S3CRET@host/c"
    assert b"S3CRET" not in pickle.dumps(InputError(f"{url} is bad.", f"Mend {url}.", url))
    logging.getLogger("seqtrain.io").warning("fetching %s", url)
    assert "fetching http://***@host/c" in caplog.text
    assert "CRET" not in redact_quotations('Invalid bucket "KEY:CRET"', "s3://KEY:CRET/x@bucket/c")


def test_s66_a_renewed_credential_is_no_change_and_another_file_is():
    def changes(url):
        return TrainSettings(restore_file=url).diff({"restore_file": "http://a:old@h/m.pt?sig=old"})

    assert not changes("http://a:new@h/m.pt?sig=new&se=later")
    assert "restore_file" in changes("http://a:old@h/other.pt?sig=old")
    assert unsigned("http://a:b@h/get?doc=1&X-Amz-Date=2&sig=3") == "http://h/get?doc=1"

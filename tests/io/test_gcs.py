"""gs://, through the real gcsfs."""

import os
import random
from contextlib import closing

import fsspec
import pytest

from seqtrain.checkpoint.files import load_checkpoint, write_checkpoint
from seqtrain.errors import InputError, RunError
from seqtrain.io import appending, files
from tests.checkpoint.tiny import assert_same_tensors, tiny_checkpoint
from tests.support.gcs import Refusal

LARGE = 6 << 20
"""gcsfs uploads this much in a resumable session, and reads it in several ranges."""


def test_the_client_is_anonymous_and_talks_to_loopback(gs_bucket, google):
    system = fsspec.core.url_to_fs(gs_bucket)[0]
    assert (system.credentials.method, system.base) == ("anon", f"{google.endpoint}/storage/v1/")


@pytest.mark.parametrize(
    ("status", "caller"), [(403, "job@example.com"), (401, "Anonymous caller")]
)
def test_a_denied_request_is_not_tried_again(gs_bucket, google, capfd, status, caller):
    denied = []

    def deny(operation, request):
        denied.append(operation)
        raise Refusal(status, f"{caller} does not have storage.objects.create access.")

    google.before = deny
    with pytest.raises(RunError, match=f"{gs_bucket}/file: .*have storage.objects.create access"):
        files.write_bytes(f"{gs_bucket}/file", b"content")
    assert denied == ["upload"] and capfd.readouterr().err == ""


def test_a_missing_bucket_is_named(gs_bucket):
    with pytest.raises(RunError, match="typo/file: cannot be written: No such file"):
        files.write_bytes(f"{gs_bucket}-typo/file", bytes(LARGE))


def test_an_upload_whose_session_is_lost_starts_again(gs_bucket, google):
    lost, content = [], random.Random(1).randbytes(LARGE)

    def lose_the_first_session(operation, request):
        if "upload_id" in request.args and not lost:
            lost.append(google.sessions.popitem())

    google.before = lose_the_first_session
    files.write_bytes(f"{gs_bucket}/file", content)
    assert lost and files.read_bytes(f"{gs_bucket}/file") == content


def test_a_file_that_is_replaced_while_it_is_read_is_never_a_mix(gs_bucket, google):
    old, new = b"o" * 3 * LARGE, b"n" * 3 * LARGE
    google.put(gs_bucket[5:], "file", old)

    def replace_after_the_first_range(operation, request):
        if operation == "download" and google.downloads and len(google.uploads) == 1:
            google.put(gs_bucket[5:], "file", new)

    google.before = replace_after_the_first_range
    with files.open_for_reading(f"{gs_bucket}/file") as file:
        assert set(file.read()) == set(b"n")


def test_a_file_that_is_removed_while_it_is_read_is_missing(gs_bucket, google):
    google.put(gs_bucket[5:], "file", b"content")
    objects = google.buckets[gs_bucket[5:]]
    google.before = lambda operation, request: operation == "download" and objects.clear()
    with pytest.raises(InputError, match="No such"), files.open_for_reading(f"{gs_bucket}/file"):
        pass


def test_only_the_tensors_that_are_asked_for_are_fetched(gs_bucket, google):
    checkpoint, url = tiny_checkpoint(decoder_ffn_embed_dim=100_000), f"{gs_bucket}/model.pt"
    write_checkpoint(checkpoint, url)
    ((_, size),) = google.uploads
    # Adam's two moments are as large as the weights.
    for tensors, expected, share in (("none", {}, 0.2), ("weights", checkpoint.model, 0.5)):
        google.downloads.clear()
        loaded = load_checkpoint(url, tensors)
        assert_same_tensors(loaded.model, expected)
        assert (loaded.settings, loaded.optimizer) == (checkpoint.settings, None)
        assert sum(size for _, size in google.downloads) < share * size


def grow(url, lines):
    with closing(appending.open_for_appending(url, "lines", "--flag")) as file:
        for line in lines:
            file.write(line)
            file._finish_upload()  # as when the store is quicker than training


def test_a_growing_file_costs_traffic_in_proportion_to_its_size(gs_bucket, google, monkeypatch):
    monkeypatch.setattr(appending, "UPLOAD_SECONDS", 0)
    lines = [os.urandom(100) for _ in range(2000)]
    grow(f"{gs_bucket}/record", lines[:1000])
    grow(f"{gs_bucket}/record", lines[1000:])
    assert files.read_bytes(f"{gs_bucket}/record") == b"".join(lines)
    assert len(google.uploads) > 20 and sum(size for _, size in google.uploads) < 13 * 200_000


def test_a_growing_file_keeps_to_the_rate_for_one_name(gs_bucket, google, monkeypatch):
    monkeypatch.setattr(appending, "UPLOAD_SECONDS", 600)
    grow(f"{gs_bucket}/record", [b"line\n"] * 100)
    assert google.uploads == [("record", 5), ("record", 500)]

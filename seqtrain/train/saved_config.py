"""Writes the configuration that repeats a run, and never over a file that the user has edited."""

import logging
import zlib
from collections.abc import Sequence

from seqtrain.checkpoint.names import CONFIG, RESOLVED_CONFIG
from seqtrain.config.file import config_text
from seqtrain.config.sources import explicit_values
from seqtrain.config.train import TrainSettings
from seqtrain.io import files

logger = logging.getLogger(__name__)


def save_config(settings: TrainSettings, planned_ends: Sequence[list[int]] = ()) -> None:
    """`planned_ends` are those that --time-budget led to, and they replace it."""
    values = explicit_values(settings)
    if planned_ends and planned_ends[-1][1]:
        values = {**values, "planned_ends": list(planned_ends)}
        del values["time_budget"]
    body = config_text(values).encode(errors="replace")
    for name in (CONFIG, RESOLVED_CONFIG):
        url = files.join(settings.save_dir, name)
        if not files.exists(url) or _is_unedited(files.read_bytes(url)):
            files.write_bytes(url, _header(body) + body)
            if name != CONFIG:
                logger.info("%s stays as it is, and %s repeats this run", CONFIG, url)
            return
    logger.info("%s and %s were edited, so they stay as they are", CONFIG, RESOLVED_CONFIG)


def _header(body: bytes) -> bytes:
    return b"# seqtrain wrote this file, and renews it unless you edit it (%08x).\n" % zlib.crc32(
        body
    )


def _is_unedited(content: bytes) -> bool:
    body = content.partition(b"\n")[2]
    return content == _header(body) + body

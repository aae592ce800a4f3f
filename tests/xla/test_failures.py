"""A replica that fails ends the job, with its rank, whatever the others are doing."""

from functools import partial

import pytest

from seqtrain.cli.train import parse_args
from seqtrain.config.devices import DistributedOptions
from seqtrain.config.resolve import grouped
from seqtrain.errors import RunError
from seqtrain.launch.xla import run_replicas
from tests.support.commands import TINY
from tests.xla import mishaps

pytestmark = pytest.mark.slow


def test_a_replica_out_of_memory_ends_those_that_wait_and_those_that_are_stuck(data, tmp_path):
    flags = "--input_shapes", "8x16", "--max-update", 5, "--num_cores", 3, "--save-dir", tmp_path
    cfg = grouped(parse_args([str(word) for word in (data, *TINY, *flags)]))
    with pytest.raises(RunError, match=r"(?s)rank 2 ran out of memory.*--input-shapes 4x16"):
        run_replicas(partial(mishaps.train_into_trouble, cfg), cfg.distributed)
    assert not list(tmp_path.glob("*.pt"))


def test_a_process_that_dies_is_named_by_its_ranks():
    with pytest.raises(RunError, match="ranks 0, 1 ended with SIGKILL"):
        run_replicas(mishaps.die, DistributedOptions(num_cores=2))

"""A captured step on XLA, in the cases where a replay could go stale or must not happen."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from seqtrain.config.devices import DeviceOptions
from seqtrain.launch.start import single_backend
from tests.xla.probe import compiled_graphs, unfit_for_a_tpu

pytestmark = pytest.mark.slow

ELSEWHERE = {}


class Total:
    """Adds `weight` times its argument, and returns the sum of the elements."""

    def __init__(self, step="add"):
        self.backend, self.traces = single_backend(DeviceOptions(tpu=True)), 0
        self.total, self.weight = self.pair(0), self.pair(1)
        self.step = self.backend.capture(getattr(self, step))

    def pair(self, value):
        return torch.full((2,), float(value)).to(self.backend.device)

    def __call__(self, *values):
        results = [self.step(self.pair(value)) for value in values]
        return [result.cpu().tolist() for result in results]

    def add(self, x):
        self.traces += 1
        return self.total.add_(self.weight * x).sum()

    def add_by_the_host(self, x):
        return self.add(self.pair(1) * x[0].item())

    def add_from_elsewhere(self, x):
        return self.add(x * ELSEWHERE["factor"])


def state_changes_in_place_and_results_stay():
    total = Total()
    alias = total.alias = total.total.detach()
    assert total(1, 2, 3) == [2, 6, 12]
    assert total.traces == 1 and alias.cpu().tolist() == [6, 6]


def a_change_from_outside_is_seen():
    total = Total()
    assert total(1, 1) == [2, 4]
    total.weight.mul_(10)
    total.total.zero_()
    assert total(1) == [20] and total.traces == 1


def replaced_state_is_traced_again():
    total = Total()
    assert total(1, 1) == [2, 4]
    total.total = total.pair(100)
    assert total(1, 1) == [202, 204] and total.traces == 2


def a_copy_is_not_taken_for_its_original():
    total = Total()
    total.total = total.weight.clone()
    assert total(1, 1, 1) == [4, 6, 8] and total.weight.cpu().tolist() == [1, 1]


def warned(run):
    with mock.patch.object(logging.Logger, "warning") as warning:
        run()
    (call,) = warning.call_args_list
    return call.args[0] % call.args[1:]


def a_step_that_reads_the_device_is_traced_each_time():
    def run():
        assert Total("add_by_the_host")(1, 2, 3) == [2, 6, 12]

    assert "reads from the device" in warned(run)


def so_is_one_with_state_out_of_reach():
    def run():
        total = Total("add_from_elsewhere")
        for factor, expected in ((1, 2), (10, 22)):
            ELSEWHERE["factor"] = total.pair(factor)
            assert total(1) == [expected]

    assert "neither an argument" in warned(run)


def so_is_any_where_torch_xla_lacks_a_call():
    def run():
        total = Total()
        assert total(1, 2, 3) == [2, 6, 12] and total.traces == 3

    Total()  # loads torch_xla
    from torch_xla import _XLAC

    with mock.patch.dict(vars(_XLAC)):
        del _XLAC._run_cached_graph
        assert "lacks _run_cached_graph" in warned(run)


def the_check_of_graphs_finds_int64_and_gather():
    total, graphs = Total(), compiled_graphs()
    matrix = torch.ones(2, 9).to(total.backend.device)
    indices = torch.ones(2, 3, dtype=torch.int32).to(total.backend.device)
    for take in (total.backend.ops.take, lambda values, at: values.gather(1, at.long())):
        total.backend.capture(take)(matrix, indices)
    ours, torchs = map(unfit_for_a_tpu, graphs)
    assert not ours
    assert any(" gather(" in line for line in torchs) and any("= s64[2,3]" in x for x in torchs)


@pytest.fixture(scope="module")
def xla_process():
    """A process can set up XLA's devices only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    "case",
    [
        state_changes_in_place_and_results_stay,
        a_change_from_outside_is_seen,
        replaced_state_is_traced_again,
        a_copy_is_not_taken_for_its_original,
        a_step_that_reads_the_device_is_traced_each_time,
        so_is_one_with_state_out_of_reach,
        so_is_any_where_torch_xla_lacks_a_call,
        the_check_of_graphs_finds_int64_and_gather,
    ],
)
def test(xla_process, case):
    xla_process.submit(case).result()

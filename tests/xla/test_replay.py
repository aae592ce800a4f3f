"""A captured step on XLA, in the cases where a replay could go stale or must not happen."""

import logging
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from seqtrain.config.devices import DeviceOptions
from seqtrain.launch.start import single_backend
from tests.launch.forks import call_in_fork, forked_pool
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


def a_constant_is_not_taken_for_state_that_was_overwritten():
    total = Total()
    unread = [total.pair(0) for _ in range(50)]

    def step(x):
        for tensor in unread:
            tensor.copy_(x + x)  # frees its buffer
        return sum(x * (number + 0.5) for number in range(100)).sum()

    total.step = total.backend.capture(step)
    assert total(1, 2, 3) == [10_000, 20_000, 30_000]


def state_is_updated_without_a_copy():
    """This reads the graph that the compiler dumps after its optimisations."""
    total = Total()
    from seqtrain.backends.xla.stacks import StackedParameter, StackMember

    def ones():
        return torch.ones(5, 7).to(total.backend.device)

    parts = [StackMember(name, ones(), None, is_embedding=False) for name in "abc"]
    stack, others = StackedParameter(parts), [ones() for _ in range(6)]

    def step(x):
        for number, part in enumerate(parts):
            part.add_gradient(part.weight * x[0] * number)
        for at in (3, 0, 5, 1, 4, 2):
            others[at].add_(stack.grad[at % 3])
        return stack.grad.sum() + others[1].sum()

    total.step = total.backend.capture(step)
    assert total(1, 2) == [35 * (3 + 2), 35 * (9 + 5)]
    folder = re.search(r"--xla_dump_to=(\S+)", os.environ["XLA_FLAGS"])[1]
    dumps = Path(folder).glob("*after_optimizations.txt")
    (graph,) = (text for text in map(Path.read_text, dumps) if "dynamic-update-slice(" in text)
    assert graph.count("may-alias") == 7
    assert not re.findall(r".*5,7\]\S* copy\(.*", graph)


def warned(run):
    """Return seqtrain's one warning. torch_xla logs its own when the process first starts it."""
    with mock.patch.object(logging.Logger, "warning", autospec=True) as warning:
        run()
    (call,) = (call for call in warning.call_args_list if call.args[0].name.startswith("seqtrain"))
    return call.args[1] % call.args[2:]


def a_step_that_reads_the_device_is_traced_each_time():
    def run():
        assert Total("add_by_the_host")(1, 2, 3) == [2, 6, 12]

    assert "reads from the device" in warned(run)


def a_step_with_unreachable_state_is_traced_each_time():
    def run():
        total = Total("add_from_elsewhere")
        for factor, expected in ((1, 2), (10, 22)):
            ELSEWHERE["factor"] = total.pair(factor)
            assert total(1) == [expected]

    assert "neither an argument" in warned(run)


def every_step_is_traced_if_torch_xla_lacks_a_call():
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
def xla_process(tmp_path_factory):
    """A process can set up XLA's devices only once."""
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path_factory.mktemp('graphs')}"
    with forked_pool(XLA_FLAGS=flags) as pool:
        yield pool


@pytest.mark.parametrize(
    "case",
    [
        state_changes_in_place_and_results_stay,
        a_change_from_outside_is_seen,
        replaced_state_is_traced_again,
        a_copy_is_not_taken_for_its_original,
        state_is_updated_without_a_copy,
        a_constant_is_not_taken_for_state_that_was_overwritten,
        a_step_that_reads_the_device_is_traced_each_time,
        a_step_with_unreachable_state_is_traced_each_time,
        every_step_is_traced_if_torch_xla_lacks_a_call,
        the_check_of_graphs_finds_int64_and_gather,
    ],
)
def test(xla_process, case):
    xla_process.submit(case).result()


def test_replay_works_where_the_environment_turns_aliasing_off():
    call_in_fork(state_changes_in_place_and_results_stay, XLA_ENABLE_PARAM_ALIASING=0)

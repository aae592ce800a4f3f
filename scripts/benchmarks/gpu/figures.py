"""Reads the steps' figures from their output, and compares them with those of earlier steps."""

import re
from collections import Counter
from collections.abc import Sequence

from benchmarks.gpu.steps import Unmet
from benchmarks.processes import Finished
from benchmarks.training import steady_rate, training_logs

# This is how far fp16's rounding may move the mean loss of the first updates, in bits.
_LOSS_TOLERANCE = 0.05


def text_of(finished: Finished) -> str:
    return "\n".join(line for _, line in finished.lines)


def of_tests(finished: Finished) -> str:
    outcomes = re.findall(r"(?m)^\[gw\d+\] .*?\b([A-Z]{5,}) (tests/.*)", text_of(finished))
    if not outcomes:
        raise Unmet("no test ran")
    counts = Counter(outcome.lower() for outcome, _ in outcomes)
    failures = [f"{outcome} {test}" for outcome, test in outcomes if outcome in ("FAILED", "ERROR")]
    return "\n".join([", ".join(f"{n} {outcome}" for outcome, n in counts.items()), *failures])


class Races:
    def __init__(self) -> None:
        self._rates: dict[str, float] = {}
        self._losses: dict[str, float] = {}
        self._peaks: dict[str, float] = {}

    def peak_of(self, name: str) -> float:
        if name not in self._peaks:
            raise Unmet(f"it needs the peak memory of {name}")
        return self._peaks[name]

    def training(self, name: str, rivals: Sequence[str], finished: Finished) -> str:
        """The updates before the first log line are a warm-up, for every contender alike."""
        logs, text = training_logs(finished), text_of(finished)
        if len(logs) < 2:
            raise Unmet("it made too few updates to time")
        self._rates[name], self._losses[name] = steady_rate(finished), float(logs[0][1]["loss"])
        updates, loss = logs[-1][1]["num_updates"], logs[-1][1]["loss"]
        parts = [self._rate(name, "tokens/s", rivals), f"loss {loss} at update {updates}"]
        warnings = re.findall(r".*(?:fused kernel for \w+ fails|ran out of memory).*", text)
        return "\n".join(["; ".join([*parts, *self._peak(name, text)]), *warnings])

    def same_training(self, name: str, rivals: Sequence[str], finished: Finished) -> str:
        """The last rival ran the same job. Graphs and split batches must not change its losses."""
        figures, twin = self.training(name, rivals, finished), rivals[-1]
        found = self._losses[name]
        if not abs(found - (expected := self._losses.get(twin, found))) <= _LOSS_TOLERANCE:
            raise Unmet(f"its first logged loss is {found}, and that of {twin} is {expected}")
        return figures

    def search(self, name: str, rivals: Sequence[str], finished: Finished) -> str:
        text = text_of(finished)
        self._rates[name] = float(re.findall(r"([\d.,]+) sentences/s", text)[-1].replace(",", ""))
        return "; ".join([self._rate(name, "sentences/s", rivals), *self._peak(name, text)])

    def _rate(self, name: str, unit: str, rivals: Sequence[str]) -> str:
        rate, timed = self._rates[name], (rival for rival in rivals if rival in self._rates)
        ratios = (f"{rate / self._rates[rival]:.2f} times {rival}" for rival in timed)
        return ", ".join([f"{rate:,.1f} {unit}", *ratios])

    def _peak(self, name: str, text: str) -> list[str]:
        if not (found := re.search(r"peak GPU memory: ([\d.]+) MiB", text)):
            return []
        self._peaks[name] = float(found[1])
        return [found[0]]

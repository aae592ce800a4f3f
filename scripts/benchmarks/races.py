"""Interleaves contenders, so that a machine's changing load falls on all alike."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple


class Lap(NamedTuple):
    rate: float
    """Higher is better."""
    megabytes: float
    remark: str = ""


Contenders = Mapping[str, Callable[[], Lap]]


def race(title: str, unit: str, contenders: Contenders, repeats: int) -> None:
    """Prints a Markdown table, with ratios to the first contender at the best of its settings.

    In a name, the settings follow a comma.
    """
    laps: dict[str, list[Lap]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            laps[name].append(contender())
    first = next(iter(laps)).partition(",")[0]
    baselines = (own for name, own in laps.items() if name.partition(",")[0] == first)
    base = max(median(lap.rate for lap in own) for own in baselines)
    print(f"\n| {title} | {unit}, median of {repeats} | range | ratio | peak MB | |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    for name, own in laps.items():
        rates = sorted(lap.rate for lap in own)
        middle, memory = median(rates), max(lap.megabytes for lap in own)
        remark = min(own, key=lambda lap: abs(lap.rate - middle)).remark
        figures = f"{middle:,.0f} | {rates[0]:,.0f}–{rates[-1]:,.0f} | {middle / base:.2f}"
        print(f"| {name} | {figures} | {memory:,.0f} | {remark} |", flush=True)

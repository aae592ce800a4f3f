"""Prints the report of scripts/gpu_cost, with counted and modelled figures apart."""

_COUNTED = {
    "tokens": "target tokens",
    "kernels": "kernels",
    "launches": "of those, launched by the host",
    "gigabytes": "gigabytes moved",
    "host_waits": "waits of the host",
    "extra_tokens": "padding, as a share of the real tokens",
    "attention": "attention kernel",
    "useful_scores": "useful share of its tiles",
    "workspace_gigabytes": "gigabytes of its workspace",
    "graphs": "graphs of a pass, in all",
}
_MODELLED = {
    "device_milliseconds": "ms of the device",
    "host_milliseconds": "ms of the host",
    "tokens_per_second": "tokens a second",
    "ratio": "times fairseq",
    "capture_seconds": "seconds of all captures",
    "ratio_with_captures": "times fairseq over a run, with them",
}


def print_table(report, *, lists_operators):
    sides = {"seqtrain": report, **({"fairseq": report["fairseq"]} if report["fairseq"] else {})}
    for name, side in sides.items():
        _row(f"{name}'s phases", "kernels", "gigabytes", "modelled ms")
        for phase, cost in side["phases"].items():
            _cost_row(phase, cost)
            operators = cost.get("operators", {}) if lists_operators else {}
            for each in sorted(operators, key=lambda n: -operators[n]["device_milliseconds"]):
                _cost_row(f"  {each}", operators[each])
        print()
    for title, figures in (("counted, an update", _COUNTED), ("modelled for an H100", _MODELLED)):
        _row(title, *sides)
        for key in (key for key in figures if key in report):
            _row(f"  {figures[key]}", *(side.get(key, "") for side in sides.values()))
        print()


def _cost_row(name, cost):
    _row(f"  {name}", cost["kernels"], cost["gigabytes"], cost["device_milliseconds"])


def _row(name, *cells):
    texts = (cell if isinstance(cell, str) else f"{cell:,}" for cell in cells)
    print(f"{name[:44]:44}", *(f"{text:>16}" for text in texts))

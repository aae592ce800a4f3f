"""The hook of --profile."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from seqtrain.io import files
from seqtrain.train.run import Moment, Run
from seqtrain.train.stepper import PHASES

logger = logging.getLogger(__name__)

_UNTIMED_STEPS, _TIMED_STEPS, _OPERATIONS_LISTED = 3, 10, 15


class Profiling:
    """It comes first among the hooks, and stops before a validation or a save."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_due = run.settings.profile and run.backend.group.rank == 0
        self._steps = self._timed = 0
        self._profiler: torch.profiler.profile | None = None

    def __call__(self, moment: Moment) -> None:
        if not self._is_due:
            return
        self._steps += 1
        pauses = moment.validates or moment.saves or moment.ends_epoch or moment.stops
        if self._profiler is not None:
            self._timed += 1
            if pauses or self._timed == _TIMED_STEPS:
                self._profiler.stop()
                self._report(self._profiler)
                self._is_due, self._profiler = False, None
        elif moment.stops:
            logger.warning(
                "--profile timed nothing: it needs %d updates in a row", _UNTIMED_STEPS + 1
            )
        elif self._steps >= _UNTIMED_STEPS and not pauses:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def _report(self, profiler: torch.profiler.profile) -> None:
        table = "\n".join(_table(profiler.key_averages(), self._timed))
        save_dir = self._run.settings.save_dir
        files.write_bytes(files.join(save_dir, "profile.txt"), f"{table}\n".encode())
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(trace))
            files.write_bytes(files.join(save_dir, trace.name), trace.read_bytes())
        logger.info("wrote profile.txt and trace.json to %s\n%s", save_dir, table)


def _table(events: Any, steps: int) -> Iterable[str]:
    """Phases are timed on the host; operations on the GPU, where there is one."""
    on_host = [e for e in events if e.device_type == torch.autograd.DeviceType.CPU]
    phases = {e.key: e.cpu_time_total for e in on_host if e.key in PHASES}
    operations = [e for e in on_host if e.key not in PHASES]
    on_gpu = {e.key: e.self_device_time_total for e in operations if e.self_device_time_total}
    own = on_gpu or {e.key: e.self_cpu_time_total for e in operations}
    yield f"mean of {steps} update(s)"
    for title, times in (("phase", phases), ("operation", own)):
        yield f"\n{title:<44}{'ms':>9}{'share':>8}"
        for name in sorted(times, key=times.__getitem__, reverse=True)[:_OPERATIONS_LISTED]:
            share = times[name] / sum(times.values())
            yield f"{name[-43:]:<44}{times[name] / steps / 1000:>9.2f}{share:>8.1%}"

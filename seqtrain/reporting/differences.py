"""Which settings, versions and data two runs do not share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.config.gates import GateOptions
from seqtrain.config.logging import LogOptions
from seqtrain.config.options import declarations, flag_of

FACTS = ("data_fingerprint", "backend", "world_size", "precision", "updates made")


@dataclass(frozen=True)
class Difference:
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        a, b = (json.dumps(value, ensure_ascii=False) for value in (self.a, self.b))
        return f"{self.name} differs: {a} against {b}"


def differences_between(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    """Of two `run` lines. What only one of them tells, as with a fairseq log, is left out."""
    ours, theirs = _facts(a), _facts(b)
    return [
        Difference(name, value, theirs[name])
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]


def _facts(run: Mapping[str, Any]) -> dict[str, Any]:
    outputs = {d.name for group in (LogOptions, GateOptions) for d in declarations(group)}
    outputs.add("save_dir")
    settings = {k: v for k, v in run.get("settings", {}).items() if k not in outputs}
    return {
        **{name.replace("_", " "): run[name] for name in FACTS if run.get(name) is not None},
        **{f"the version of {name}": value for name, value in run.get("versions", {}).items()},
        **{"DATA" if name == "data" else flag_of(name): value for name, value in settings.items()},
    }

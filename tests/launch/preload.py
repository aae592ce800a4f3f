"""The modules that the fork server of tests/launch/forks.py imports once, for all of its forks."""

from importlib import import_module
from importlib.util import find_spec

from seqtrain.imports import importing

MODULES = [
    "seqtrain.backends.fsdp",
    "seqtrain.launch.native",
    "seqtrain.launch.xla",
    "seqtrain.parity.probe",
    "seqtrain.train.job",
    "tests.launch.forks",
    "tests.launch.jobs",
    "torch._dynamo",  # FSDP2 imports this in its first forward pass.
]
XLA_MODULES = ["seqtrain.launch.xla_replica", "torch_xla.distributed.xla_multiprocessing"]

with importing("torch"):
    for module in MODULES + (XLA_MODULES if find_spec("torch_xla") else []):
        import_module(module)

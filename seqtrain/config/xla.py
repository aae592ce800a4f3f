"""Options that only the XLA backend reads."""

from dataclasses import dataclass

from seqtrain.config.options import Options, option


@dataclass(kw_only=True)
class XlaOptions(Options):
    """XLA and TPUs."""

    compilation_cache: str | None = option(
        None,
        "keep XLA's compiled graphs in this local directory, so that a restarted job"
        " compiles nothing again",
        metavar="DIR",
    )

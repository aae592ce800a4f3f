"""Ways to run the same computation sooner, and to see where its time goes."""

from dataclasses import dataclass

from seqtrain.config.options import Options, option


@dataclass(kw_only=True)
class SpeedOptions(Options):
    """Speed."""

    compile: bool = option(False, "train the layers and the loss through torch.compile")
    no_c_kernels: bool = option(
        False, "on the CPU, use only torch's operations, and not our faster ones that gcc builds"
    )
    cuda_graphs: bool = option(
        False, "record each batch shape's forward and backward pass once, and replay it"
    )
    profile: bool = option(
        False, "time ten updates; write profile.txt and trace.json to the save directory"
    )

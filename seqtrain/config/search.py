"""How translations are searched for."""

from dataclasses import dataclass

from seqtrain.config.options import Options, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class SearchOptions(Options):
    """Search."""

    beam: int = option(5, "hypotheses kept at each step; 1 is greedy", at_least=1)
    nbest: int = option(1, "hypotheses to give for each sentence", at_least=1)
    max_len_a: float = option(
        0.0, "a translation has at most A * source length + B tokens", at_least=0, at_most=1e6
    )
    max_len_b: int = option(200, "B of --max-len-a", at_least=0, at_most=1e9)
    min_len: int = option(1, "fewest tokens in a translation", at_least=0)
    lenpen: float = option(
        1.0,
        "a score is the log-probability over the length to this power; higher favours longer",
        at_least=-50,
        at_most=50,
    )
    unnormalized: bool = option(False, "rank by log-probability alone, whatever the length")
    unkpen: float = option(0.0, "subtract this from the log-probability of <unk>", at_least=-1e6)
    temperature: float = option(1.0, "divide the logits by this", above=0, at_most=1e6)
    no_repeat_ngram_size: int = option(0, "never repeat an n-gram of this size", at_least=0)
    sampling: bool = option(False, "draw --beam independent samples in place of searching")
    sampling_topk: int = option(-1, "sample among this many likeliest tokens; -1 is all")
    sampling_topp: float = option(
        -1.0,
        "sample among the fewest tokens that reach this probability; overrides --sampling-topk",
        at_most=1,
    )
    seed: int = option(1, "seed of the sampling", at_least=0)
    no_beamable_mm: bool = option(False, "accepted for fairseq's sake; changes nothing")
    no_early_stop: bool = option(False, "accepted for fairseq's sake; changes nothing")

    def check(self) -> None:
        if self.sampling and self.nbest != self.beam:
            raise InputError(
                f"--sampling draws --beam {self.beam} samples, but --nbest is {self.nbest}.",
                "Set both to the number of samples that you want.",
            )
        if not self.sampling and (self.sampling_topk > 0 or self.sampling_topp > 0):
            raise InputError("--sampling-topk and --sampling-topp need --sampling.")
        if self.nbest > self.beam:
            raise InputError(
                f"--nbest {self.nbest} is more than --beam {self.beam} can give.", "Raise --beam."
            )
        if self.max_len_a == 0 and self.min_len > self.max_len_b:
            raise InputError(f"--min-len {self.min_len} is above --max-len-b {self.max_len_b}.")

    def longest_translation(self, source_length: int, max_target_positions: int) -> int:
        """In tokens, without the end marker."""
        return min(int(self.max_len_a * source_length + self.max_len_b), max_target_positions - 1)

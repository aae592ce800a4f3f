"""A LoRA job on all its paths: adapters on some of the fused projections, and new tokens."""

from tests.support.commands import TINY, seqtrain
from tests.support.corpora import make_data


def with_more_words(data, folder):
    """Data with the same joined dictionary, and three more words at its end."""
    folder.mkdir(exist_ok=True)
    entries = (data / "dict.src.txt").read_text() + "w12 1\nw13 1\nw14 1\n"
    (folder / "dict.txt").write_text(entries)
    return make_data(folder, "--srcdict", folder / "dict.txt", "--joined-dictionary", words=15)


def lora_job(data, folder):
    """The words of a command, less its batches and its save directory."""
    base = "--max-tokens", 999, "--max-update", 2, "--share-all-embeddings", "--cpu"
    seqtrain("train", data, *TINY, *base, "--save-dir", folder / "base")
    return [
        *(with_more_words(data, folder / "more"), "--finetune-from-model", folder / "base"),
        *(*TINY, "--share-all-embeddings"),
        *("--lora-rank", 4, "--lora-targets", "q_proj", "v_proj", "fc1", "--validate-at-start"),
    ]

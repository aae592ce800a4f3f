"""The commands and the programs of docs/multilingual.md run, with one update each."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from tests.support.commands import ROOT, seqtrain
from tests.support.multilingual import meanings, write_text

PAGE = (ROOT / "docs" / "multilingual.md").read_text()
SHORTER = {
    "train": "--cpu --max-update 1 --max-tokens 64 --encoder-embed-dim 16 --decoder-embed-dim 16 "
    "--spm-vocab-size 30 --spm-normalization identity --data-cache cache",
    "translate": "--cpu --max-len-a 0 --max-len-b 3",
}


@pytest.mark.slow
def test_the_examples(work, capsys):
    for seed, name in enumerate(("corpus/train", "corpus/valid", "law/train", "law/valid", "test")):
        write_text(Path(name), ("en", "de", "fr"), meanings(12, seed))
    write_text(Path("mono"), ["de"], meanings(9, "mono"))
    log = ""
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL):
        for program, *words in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program == "cp":
                shutil.copy(*words)
            else:
                log += seqtrain(*words, *SHORTER.get(words[0], "").split()).out
    assert "(from mono.en, line 1): 9 pairs, tagged <bt>; an epoch holds 9" in log
    assert "train: 12 pairs from distilled.en" in log
    assert load_checkpoint("mixed/checkpoint_last.pt").vocabulary.tags == ("<law>",)
    exported = json.loads(Path("model-ct2/languages.json").read_text())
    assert exported["source_prefix"] == ["__{target}__"]

    capsys.readouterr()
    programs = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    for program in programs:
        exec(program, {})
    assert capsys.readouterr().out.count("\n") == len(programs) == 2

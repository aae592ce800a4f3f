import pytest

from tests.support.commands import TINY, seqtrain
from tests.support.corpora import make_data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "batches"), [("copy", "--batch-size 48"), ("reverse", "--pack --max-tokens 256")]
)
def test_a_tiny_model_learns(tmp_path, task, batches):
    data = make_data(tmp_path, task=task, train=2000, test=100, words=10, lengths=(3, 6))
    flags = f"""{batches} --lr 0.01 --lr-scheduler hold_decay --warmup-updates 30 --max-update 400
        --dropout 0 --clip-norm 1 --encoder-normalize-before --decoder-normalize-before
        --no-scale-embedding --save-interval 100 --validate-interval 100"""
    seqtrain("train", data, *TINY, *flags.split(), "--save-dir", tmp_path)
    text = (tmp_path / "test.src").read_text()
    model = tmp_path / "checkpoint_last.pt"
    outputs = seqtrain("translate", "--path", model, stdin=text.encode()).out.splitlines()

    seen = set((tmp_path / "train.src").read_text().splitlines())
    right = [
        output.split() == source.split()[:: 1 if task == "copy" else -1]
        for source, output in zip(text.splitlines(), outputs, strict=True)
        if source not in seen
    ]
    assert len(right) > 70
    assert sum(right) >= 0.9 * len(right)

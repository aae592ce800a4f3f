"""The same batches, in the same order and with the same content, as the real fairseq."""

import json

import pytest

from seqtrain.config.data import BatchOptions, DataOptions
from seqtrain.config.model import PositionLimits
from seqtrain.config.parser import parse
from seqtrain.data.directory import DataDirectory
from seqtrain.data.sampler import BatchSampler
from tests.support.corpora import make_data
from tests.support.fairseq import fairseq_python, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

EPOCHS = (1, 2, 7)
SKIP = "--skip-invalid-size-inputs-valid-test"
# Seed, position limit, flags.
CASES = [
    (1, 1024, "--max-tokens 256"),
    (7, 1024, "--max-tokens 100 --required-batch-size-multiple 1"),
    (3, 1024, "--max-tokens 333 --required-batch-size-multiple 5 --left-pad-source"),
    (1, 1024, "--batch-size 12 --left-pad-target"),
    (0, 1024, "--batch-size 3"),
    (2, 1024, "--max-tokens 300 --batch-size 20"),
    (5, 18, f"--max-tokens 200 {SKIP}"),
]

# Asks the task for its batches as the trainer does, for training and for evaluation.
FAIRSEQS_BATCHES = """
import json, sys
from fairseq import options, tasks, utils

data, cases, epochs = json.load(sys.stdin)
answers = []
for seed, limit, flags in cases:
    args = options.parse_args_and_arch(
        options.get_training_parser(), [data, "--arch", "transformer", *flags.split()]
    )
    task = tasks.setup_task(args)
    answer = {}
    for subset in ("train", "valid", "test"):
        training = subset == "train"
        task.load_dataset(subset)
        limits = [(limit, limit), args.max_tokens] if training else [(limit, limit)]
        for epoch in epochs:
            batches = task.get_batch_iterator(
                task.dataset(subset),
                max_tokens=args.max_tokens,
                max_sentences=args.batch_size,
                max_positions=utils.resolve_max_positions(*limits),
                ignore_invalid_inputs=training or args.skip_invalid_size_inputs_valid_test,
                required_batch_size_multiple=args.required_batch_size_multiple,
                seed=seed,
                epoch=epoch,
                disable_iterator_cache=True,
            ).next_epoch_itr(shuffle=training)
            answer[f"{subset} {epoch}"] = [
                sorted(zip(*(tensor.tolist() for tensor in (
                    b["id"],
                    b["net_input"]["src_tokens"],
                    b["net_input"]["prev_output_tokens"],
                    b["target"],
                ))))
                for b in batches
            ]
    answers.append(answer)
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    sizes = {"train": 400, "valid": 150, "test": 150, "lengths": (1, 24), "words": 5}
    return make_data(tmp_path_factory.mktemp("batches"), task="stretch", **sizes)


@pytest.fixture(scope="module")
def answers(corpus):
    question = json.dumps([str(corpus), CASES, EPOCHS])
    return json.loads(fairseq_python("-c", FAIRSEQS_BATCHES, stdin=question).splitlines()[-1])


def rows(epoch_batches, index):
    """Sorted by pair, since fairseq reorders the rows within a batch."""
    batch = epoch_batches.batch(index)
    columns = (
        epoch_batches.pair_indices(index),
        batch.source.tokens,
        batch.target.tokens,
        batch.labels,
    )
    return sorted(map(list, zip(*(column.tolist() for column in columns), strict=True)))


@pytest.mark.parametrize("subset", ["train", "valid", "test"])
@pytest.mark.parametrize("case", CASES, ids=[flags for _, _, flags in CASES])
def test_batches_are_fairseqs(corpus, answers, case, subset):
    seed, limit, flags = case
    directory = DataDirectory(parse(DataOptions, [str(corpus)], "train"))
    sampler = BatchSampler(
        directory.subset(subset),
        directory.vocabulary,
        parse(BatchOptions, flags.split(), "train"),
        PositionLimits(max_source_positions=limit, max_target_positions=limit),
        seed=seed,
        training=subset == "train",
        static_shapes=False,
    )
    for epoch in EPOCHS:
        epoch_batches, theirs = (
            sampler.batches(epoch),
            answers[CASES.index(case)][f"{subset} {epoch}"],
        )
        assert len(theirs) > 3
        assert [rows(epoch_batches, index) for index in range(len(epoch_batches))] == theirs

import pytest
import torch

from seqtrain.text.dictionary import PAD
from tests.optim.rig import OPTIMIZERS, SGD, Rig, assert_identical, assert_near
from tests.optim.runs import NGRAMS, last, train
from tests.support.commands import curve

SOURCE_EMBEDDINGS = "encoder.embed_tokens.weight"
LAZY_OPTIMIZERS = {name: flags for name, flags in OPTIMIZERS.items() if name != "adafactor"}


@pytest.mark.parametrize(
    ("flag", "rows"), [("--sparse-embed-grad", [0.9, 0.925941]), ("", [0.832670, 0.925941])]
)
def test_lazy_and_dense_adam(flag, rows, traced):
    adam = "--optimizer adam --lr 0.1 --adam-betas (0.9,0.98)"
    rig = Rig(f"{adam} {flag}", traced=traced, embedding=[[1], [1]])
    rig.step(embedding=[(0, [1])])
    rig.step(embedding=[(1, [1])])
    assert_near(rig["embedding"].flatten(), rows)


@pytest.mark.parametrize("optimizer", LAZY_OPTIMIZERS.values(), ids=LAZY_OPTIMIZERS)
def test_sparse_equals_masked_and_leaves_other_rows_alone(optimizer):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(8, 3, generator=generator)
    rigs = [
        Rig(f"{optimizer} --sparse-embed-grad", traced=t, embedding=start) for t in (False, True)
    ]
    for batches in ([[0, 1, 1], [1, 5]], [[2]], [], [[0, 7], [7], [2]]):
        others = [row for row in range(8) if not any(row in ids for ids in batches)]
        rows = [[(i, torch.randn(3, generator=generator).tolist()) for i in ids] for ids in batches]
        for rig in rigs:

            def of_others(rig=rig, others=others):
                return [
                    t[others]
                    for t in (rig["embedding"], *rig.states()["embedding.weight"].values())
                ]

            before = of_others()
            for batch in rows:
                rig.backward(embedding=batch)
            rig.step()
            assert_identical(of_others(), before)
        assert_near(rigs[0]["embedding"], rigs[1]["embedding"])
        torch.testing.assert_close(rigs[0].states(), rigs[1].states())
    assert (rigs[0]["embedding"] != start).any(1).nonzero().flatten().tolist() == [0, 1, 2, 5, 7]


def test_a_lookup_touches_its_row_even_with_a_zero_gradient_but_padding_does_not(traced):
    rig = Rig(f"{SGD} --weight-decay 0.5 --sparse-embed-grad", traced=traced, embedding=[[1]] * 3)
    rows = rig.model.embedding(torch.tensor([0, 1]), torch.tensor([True, False]))
    rig.params.backward(rows.sum() * 0, is_last=True)
    rig.step()
    assert rig["embedding"].flatten().tolist() == [0.5, 1, 1]


def test_the_gradient_holds_only_the_rows_looked_up():
    rig = Rig(f"{SGD} --sparse-embed-grad", embedding=torch.zeros(1000, 2))
    rig.backward(embedding=[(7, [1, 2]), (900, [3, 4]), (7, [1, 1])])
    rig.params.all_reduce()
    assert rig.params.trained[0].grad.tolist() == [[2, 3], [3, 4]]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_under_plain_sgd_a_sparse_run_equals_a_dense_one(data, tmp_path, precision):
    flags = [*NGRAMS, "--update-freq", 2, "--clip-norm", 0.5, "--precision", precision]
    for name, more in (("dense", []), ("sparse", ["--sparse-embed-grad"])):
        train(data, tmp_path / name, *flags, *more, optimizer=["--optimizer=sgd", "--lr=0.5"])
    assert curve(tmp_path / "sparse") == pytest.approx(curve(tmp_path / "dense"), abs=1e-3)
    sparse, dense = (last(tmp_path / name).model for name in ("sparse", "dense"))
    torch.testing.assert_close(sparse, dense, atol=1e-5 if precision == "fp32" else 1e-3, rtol=0)


def test_through_train_only_the_chosen_sides_rows_escape_weight_decay(data, tmp_path):
    flags = ["--sparse-embed-grad", "--sparse-embed-side", "encoder", "--weight-decay", 1, *NGRAMS]
    models = []
    for updates in (1, 3):
        train(data, tmp_path, *flags, updates=updates)
        models.append(last(tmp_path).model)
    moved = {name: (models[0][name] != models[1][name]).any(-1) for name in models[0]}
    assert moved[SOURCE_EMBEDDINGS].tolist() == [False, False, True, False] + [True] * 12
    assert (~moved["decoder.embed_tokens.weight"]).nonzero().tolist() == [[PAD]]
    for part in ("table", "importance"):
        assert 0 < moved[f"encoder.embed_ngrams.{part}.weight"].sum() < 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--share-all-embeddings", "encoder's embedding matrix: it is tied"),
        ("--share-decoder-input-output-embed", "--sparse-embed-side encoder"),
        ("--encoder-freeze-embed", "encoder's embedding matrix: it is frozen"),
        ("--freeze decoder.embed*", "decoder's embedding matrix: it is frozen"),
        ("--optimizer adafactor", "does not work with --optimizer adafactor"),
    ],
)
def test_what_cannot_be_sparse_is_refused_before_training(data, tmp_path, flags, message):
    flags = ["--sparse-embed-grad", *flags.split()]
    assert message in train(data, tmp_path, *flags, optimizer=SGD.split(), status=2).err
    assert not (tmp_path / "metrics.jsonl").exists()

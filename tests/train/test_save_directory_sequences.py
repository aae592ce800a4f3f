"""Random commands on one save directory lose no model, and pass no gate on another job."""

import json
import random
import shlex

import pytest

from seqtrain.checkpoint.files import checkpoint_at, load_checkpoint
from seqtrain.model.checkpoint import weights_digest
from tests.support.commands import TINY, record, seqtrain
from tests.support.corpora import make_data

CHANGES = {
    "data": ["{first}", "{second}"],
    "learning": ["", "--lr 0.3", "--seed 2", "--clip-norm 0.1", "--dropout 0"],
    "length": ["--max-epoch 1", "--max-epoch 2", "--max-epoch 3"],
    "validation": ["", "--valid-subset test", "--best-checkpoint-metric nll_loss"],
    "start": [
        "",
        "--reset-optimizer --reset-dataloader",
        "--reset-meters",
        "--finetune-from-model {base}",
        "--restore-file {base}/checkpoint_last.pt",
        "--restore-file {run}/checkpoint1.pt",
        "--restore-file {run}/checkpoint_best.pt --reset-optimizer --reset-dataloader",
    ],
}
OTHER_COMMANDS = [
    "average --inputs {run} --num-epoch-checkpoints 1 --output {run}/checkpoint_last.pt",
    "average --inputs {run} --num-epoch-checkpoints 1 --output {run}/average.pt",
    "export --path {run} --format fairseq --overwrite --output {run}/checkpoint_best.pt",
    "export --path {run} --format fairseq --overwrite --output {run}/exported.pt",
]
JOB = f"{shlex.join(TINY)} --cpu --batch-size 24"


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    first = make_data(folder / "first", "--joined-dictionary", train=48)
    second = make_data(
        folder / "second", "--joined-dictionary", "--srcdict", first / "dict.src.txt", train=40
    )
    seqtrain("train", first, *shlex.split(JOB), "--max-update", 1, "--save-dir", folder / "base")
    return {"first": first, "second": second, "base": folder / "base"}


def models_in(folder, pattern):
    loaded = {path: load_checkpoint(path, "weights") for path in folder.glob(pattern)}
    return {path: (weights_digest(model.model), model.run_id) for path, model in loaded.items()}


def loss_of(path, data, subset, folder):
    flags = "--valid-subset", subset, "--metrics-file", folder / "measured/metrics.jsonl"
    seqtrain("validate", data, "--path", path, *flags)
    return record(folder / "measured", "valid")[-1]["loss"]


@pytest.mark.parametrize("seed", range(4))
def test_no_model_is_lost_and_gates_judge_this_jobs_result(places, tmp_path, seed):
    rng, run, report = random.Random(seed), tmp_path / "run", tmp_path / "report.json"
    chosen, trained_by = {name: choices[0] for name, choices in CHANGES.items()}, None
    for _ in range(12):
        name = rng.choice(list(CHANGES))
        chosen[name] = rng.choice(CHANGES[name])
        command = f"train {JOB} {' '.join(chosen.values())} --save-dir {{run}}"
        command += rng.choice(["", "", " --stop-at-update 3"])
        command += f" --target-valid-loss 100 --json {report}"
        if run.exists() and rng.random() < 0.2:
            command = rng.choice(OTHER_COMMANDS)
        elif rng.random() < 0.1 and (run / "checkpoint_last.pt").exists():
            (run / "checkpoint_last.pt").unlink()
        before = models_in(run, "checkpoint*.pt")
        best = run / "checkpoint_best.pt"
        old_best = best.read_bytes() if best.exists() else None

        outcome = seqtrain(*shlex.split(command.format(run=run, **places)), status=None)
        assert outcome.status in (0, 2, 3), outcome.err

        data = chosen["data"].format(**places)
        subset = "test" if "test" in chosen["validation"] else "valid"
        kept = {digest for digest, _ in models_in(run, "**/*.pt").values()}
        now = models_in(run, "checkpoint*.pt")
        for path, (digest, run_id) in before.items():
            if digest in kept:
                continue
            # Only its own run replaces a model: the last by a later one, and the best by a better.
            assert outcome.status != 2 and now[path][1] == run_id, (command, path)
            assert path.name in ("checkpoint_last.pt", best.name), (command, path)
            if path == best:
                (tmp_path / "old.pt").write_bytes(old_best)
                old = loss_of(tmp_path / "old.pt", data, subset, tmp_path)
                assert loss_of(best, data, subset, tmp_path) <= old + 0.001, command

        if command.startswith("train") and outcome.status != 2:
            job = chosen["data"], chosen["learning"]
            if "nothing was trained" not in outcome.out:
                trained_by = job
            elif "had finished already" in outcome.out and outcome.status == 0 and trained_by:
                assert job == trained_by or "{base}" in chosen["start"], command
        if command.startswith("train") and outcome.status == 0 and now:
            (verdict,) = json.loads(report.read_text())["gates"]
            measured = loss_of(checkpoint_at(run), data, subset, tmp_path)
            assert verdict["value"] == pytest.approx(measured, abs=1e-4), command

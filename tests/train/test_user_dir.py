"""--user-dir, with the examples of docs/plugins.md."""

import re
import sys

import pytest
import torch

from seqtrain import parse_args
from seqtrain.config.model import ARCHITECTURES
from seqtrain.config.optim import CRITERIONS
from seqtrain.train import criterions
from tests.support.commands import ADAM, ROOT, curve, record, seqtrain, seqtrain_process
from tests.train.jobs import checkpoint, train

OWN, CRITERION, FAIRSEQ = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S
)
NARROW = "--encoder-embed-dim", 16, "--encoder-ffn-embed-dim", 16
JOB = *ADAM, "--cpu", "--batch-size", 40, "--max-update", 2
REGISTER = "from fairseq.models import register_model_architecture as register\n"


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    architectures, names = dict(ARCHITECTURES), list(CRITERIONS)
    yield
    ARCHITECTURES.clear()
    ARCHITECTURES.update(architectures)
    CRITERIONS[:] = names
    criterions._REGISTERED.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "my_plugin"]:
        del sys.modules[name]


def plugin(folder, text, file="__init__.py"):
    path = folder / "my_plugin" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return folder / "my_plugin"


def settings(user_dir, *flags):
    return parse_args(list(map(str, ["data", *ADAM, "--user-dir", user_dir, *flags])))


def test_an_architecture_trains_and_its_checkpoint_needs_no_plugin(data, tmp_path):
    user_dir, run = plugin(tmp_path, OWN), tmp_path / "run"
    flags = "--user-dir", user_dir, "--arch", "deep_shallow", *NARROW, "--encoder-layers", 3
    seqtrain("train", data, *JOB, *flags, "--save-dir", run)
    stored = checkpoint(run)["settings"]
    assert (stored["encoder_layers"], stored["decoder_layers"]) == (3, 2)
    assert stored["decoder_embed_dim"] == 16 and stored["encoder_normalize_before"]
    assert "user_dir" not in (run / "config.toml").read_text()

    del ARCHITECTURES["deep_shallow"], sys.modules["my_plugin"]
    plugin(tmp_path, "raise SystemExit('imported')")
    path = run / "checkpoint_last.pt"
    assert seqtrain("translate", "--path", path, "--max-len-b", 3, stdin=b"w1\n").out
    seqtrain("validate", data, "--path", path)
    seqtrain("train", data, *JOB, "--finetune-from-model", path, "--save-dir", tmp_path / "tuned")
    again = "train", "--config", run / "config.toml"
    assert "the checkpoint gives the sizes" in seqtrain(*again).out
    assert "--user-dir" in seqtrain(*again, "--save-dir", tmp_path / "new", status=2).err


def test_a_configuration_file_runs_no_code(tmp_path):
    user_dir = plugin(tmp_path, "raise SystemExit('imported')")
    (tmp_path / "job.toml").write_text(f"user_dir = '{user_dir}'\n")
    error = seqtrain("train", "data", "--config", tmp_path / "job.toml", status=2).err
    assert "job.toml, line 1: --user-dir runs code" in error


def test_a_criterion_trains_and_validates(data, tmp_path):
    (file := tmp_path / "my_plugin.py").write_text(CRITERION)
    train(data, tmp_path / "built-in", "--max-update 3")
    train(data, run := tmp_path / "own", f"--max-update 3 --user-dir {file} --criterion z_loss")
    own, built_in = (curve(folder, "nll_loss") for folder in (run, tmp_path / "built-in"))
    assert own[0] == pytest.approx(built_in[0], rel=1e-5) and own[2] != built_in[2]
    assert curve(run)[0] > own[0] and record(run, "valid")[0]["extra"]["z"] > 0
    validate = "validate", data, "--path", run / "checkpoint_last.pt"
    assert "| z " in seqtrain(*validate, "--user-dir", file).out
    CRITERIONS.remove("z_loss")
    criterions._REGISTERED.clear()
    assert "no --user-dir registers the criterion z_loss" in seqtrain(*validate).out


@pytest.mark.slow
def test_workers_load_it_too(data, tmp_path):
    plugin(tmp_path, FAIRSEQ, "models/sizes.py")
    flags = "--user-dir", plugin(tmp_path, CRITERION), "--arch", "transformer_narrow", *NARROW
    flags += "--criterion", "z_loss", "--distributed-world-size", 2, "--save-dir", tmp_path / "run"
    seqtrain_process("train", data, *JOB, *flags)
    assert record(tmp_path / "run", "run")[0]["world_size"] == 2
    assert record(tmp_path / "run", "train")[0]["extra"]["z"] > 0


@pytest.mark.parametrize("file", ["__init__.py", "models/sizes.py"])
def test_a_fairseq_plugin_that_names_sizes_loads_unchanged(tmp_path, file):
    unused = "import fairseq.utils\nfrom fairseq.models.transformer import TransformerModel\n"
    user_dir = plugin(tmp_path, unused + FAIRSEQ, file)
    found = settings(user_dir, "--arch", "transformer_narrow")
    assert (found.encoder_embed_dim, found.decoder_embed_dim, found.dropout) == (256, 256, 0.1)
    assert (found.encoder_layers, found.decoder_layers, found.encoder_attention_heads) == (3, 6, 4)
    found = settings(user_dir, "--arch", "transformer_narrow", "--encoder-embed-dim", 64)
    assert (found.decoder_embed_dim, found.decoder_ffn_embed_dim) == (64, 256)
    assert "fairseq" not in sys.modules


def test_a_fairseq_plugin_may_build_on_a_named_architecture_and_take_a_name_of_ours(tmp_path):
    text = f"""{REGISTER}from fairseq.models import transformer
@register("transformer", "transformer_small")
def small(args):
    args.adaptive_softmax_cutoff, args.relu_dropout, args.decoder_layers = None, 0.2, 1
    transformer.transformer_iwslt_de_en(args)
"""
    found = settings(plugin(tmp_path, text), "--arch", "transformer_small", "--decoder-layers", 2)
    sizes = found.encoder_ffn_embed_dim, found.decoder_layers, found.activation_dropout
    assert sizes == (1024, 2, 0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "from fairseq.models.transformer import TransformerModel as M\nclass Own(M): pass",
            "line 2: this plug-in derives a class from fairseq.models.transformer.TransformerModel",
        ),
        (
            "from fairseq.tasks import register_task\n\nregister_task('own')",
            "line 3: this plug-in calls fairseq.tasks.register_task",
        ),
        ("import fairseq.utils\nfairseq.utils.item = int", "replaces item in fairseq.utils"),
        (f"{REGISTER}register('lstm', 'own')", "line 2: own is an architecture of the model lstm"),
        (
            f"{REGISTER}@register('transformer', 'own')\ndef f(a): a.cross_self_attention = True",
            "line 2: the architecture own sets --cross-self-attention",
        ),
        ("import seqtrain\nseqtrain.register_architecture('own', layers=2)", "sets layers, which"),
        ("import seqtrain\nseqtrain.register_criterion('own')(int)", "from seqtrain.Criterion"),
        ("\ndef", "line 2: --user-dir failed to load: SyntaxError"),
        ("import no_such_module", "line 1: --user-dir failed to load: ModuleNotFoundError"),
    ],
)
def test_a_plugin_that_cannot_work_is_refused_with_the_reason(tmp_path, text, message):
    flags = "--user-dir", plugin(tmp_path, text), "--arch", "own"
    error = seqtrain("train", "data", *ADAM, *flags, status=2).err
    assert "my_plugin/__init__.py, line" in error and message in error


def test_decoding_refuses_a_plugin_with_a_model_of_its_own(tmp_path):
    user_dir = plugin(tmp_path, "from fairseq.models import register_model\nregister_model('m')")
    error = seqtrain("generate", "data", "--path", "none", "--user-dir", user_dir, status=2).err
    assert "calls fairseq.models.register_model" in error


def test_a_folder_without_a_module_or_with_a_taken_name_is_refused(tmp_path):
    (tmp_path / "torch.py").touch()
    for user_dir, message in ((tmp_path, "no Python module"), (tmp_path / "torch.py", "Rename")):
        assert message in seqtrain("train", "data", "--user-dir", user_dir, status=2).err
    assert sys.modules["torch"] is torch

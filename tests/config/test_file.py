"""--config: reading a file, its place among flags and recipes, and writing one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain import InputError, parse_args
from seqtrain.config.file import config_text
from seqtrain.config.recipes import RECIPES
from seqtrain.config.sources import Sources, explicit_values, given_values

TEXT = """# Größer
data = "bin"
optimizer = "adam"
lr = 0.001
adam-betas = [0.9, 0.98]
input_shapes = ["8x4", [4, 8]]
valid_subset = ["valid", "test"]
share_all_embeddings = true
left_pad_source = false
eval_bleu = true
eval_bleu_args = { beam = 2 }
wd = 0.1
"""
FLAGS = """bin --optimizer adam --lr 0.001 --adam-betas 0.9,0.98 --input-shapes 8x4 4x8
--valid-subset valid,test --share-all-embeddings --left-pad-source False --eval-bleu
--eval-bleu-args {"beam":2} --weight-decay 0.1"""


def loaded(folder, text, flags="", encoding="utf-8"):
    (folder / "run.toml").write_bytes(text.encode(encoding))
    return parse_args(["--config", str(folder / "run.toml"), *flags.split()])


def with_recipe(args):
    return Sources(given_values(args), args.recipe, RECIPES.get(args.recipe, {})).merged()


def values(settings):
    return {**settings.to_dict(), "config": None, "recipe": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_says_what_the_flags_say(tmp_path, encoding, newline):
    settings = loaded(tmp_path, TEXT.replace("\n", newline).rstrip(), encoding=encoding)
    assert values(settings) == values(parse_args(FLAGS.split()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_tokns = 5", "Did you mean --max-tokens"),
        ("arch = transformer", "this is not TOML"),
        ("dropout: 0.1", "this is not TOML"),
        ("dropout = 0,1", "this is not TOML"),
        ("dropout\xa0= 0.1", r"in 'dropout\\xa0= 0.1'"),
        ("dropout = 2", "must be below 1"),
        ("max_epoch = 1.5", "expected a whole number"),
        ("max_epoch = true", "expected a whole number"),
        ('bf16 = "false"', "must be true or false"),
        ("save_dir = false", "must be text"),
        ('save_dir = ["a", "b"]', "must be text"),
        ('save_dir = "runs\\new"', "Use single quotes"),
        ("max-update = 2", "set a second time"),
        ("mu = 2", "set a second time"),
        ("[model]", "is a table"),
        ('config = "other.toml"', "cannot be set in"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message) as caught:
        loaded(tmp_path, f'data = "bin"\nmax_update = 1\n{line}\n')
    assert "run.toml, line 3: " in str(caught.value)


def test_a_missing_or_newer_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml"):
        parse_args(["--config", str(tmp_path / "absent.toml")])
    with pytest.raises(InputError, match="Upgrade"):
        loaded(tmp_path, "config_version = 3")


def test_flags_override_the_file_which_overrides_the_recipe(tmp_path, monkeypatch):
    recipe = {"dropout": 0.4, "seed": 4, "max_epoch": 4, "no_save": True, "pack": True}
    monkeypatch.setitem(RECIPES, "base", recipe)
    text = 'recipe = "base"\nseed = 5\nmax_epoch = 5\nno_save = false\nno_pack = true\nbf16 = true'
    settings = with_recipe(loaded(tmp_path, text, "bin --max-epoch 6 --no-bf16"))
    assert (settings.dropout, settings.seed, settings.max_epoch) == (0.4, 5, 6)
    assert not (settings.no_save or settings.pack or settings.bf16)


@pytest.mark.parametrize(
    ("text", "flags", "name", "value"),
    [
        ("max_tokens = 64", "bin --input-shapes 8x8", "max_tokens", None),
        ('precision = "auto"', "bin --bf16", "requested_format", "bf16"),
        ("bf16 = true", "bin --precision fp32", "requested_format", "fp32"),
        ('trainpref = "text"\nspm_vocab_size = 50', "bin", "trainpref", []),
        ('trainpref = "text"\ntokenizer = "moses"', "bin", "tokenizer", None),
        ('data = "old"\ntokenizer = "moses"', "bin", "tokenizer", "moses"),
        ('data = "bin"', "--trainpref text", "data", None),
        ("num_cores = 8", "bin --cpu", "wants_xla", False),
    ],
)
def test_a_flag_replaces_the_files_answer_to_the_same_question(tmp_path, text, flags, name, value):
    assert getattr(loaded(tmp_path, text, flags), name) == value


def test_a_clash_with_the_file_names_the_file(tmp_path):
    with pytest.raises(InputError, match=r"run\.toml sets --adam-eps"):
        loaded(tmp_path, "adam_eps = 1e-6", "bin --optimizer sgd")


CHOICES = [
    *("--optimizer sgd", "--lr-scheduler inverse_sqrt", "--criterion cross_entropy", "--bf16"),
    *("--arch transformer_tiny --encoder-embed-dim 32", "--no-pack", "--epoch-checkpoints"),
    *("--batch-size 3", "--max-update 9", "--left-pad-source", "--freeze a* b", "--lr 1e-7"),
    *('--eval-bleu --eval-bleu-args {"beam":2}', "--target-train-loss inf", "--dropout 0"),
]


@given(
    recipe=st.sampled_from([name for name in RECIPES if name != "auto"]),
    choices=st.lists(st.sampled_from(CHOICES), unique=True, max_size=5),
    name=st.text(st.characters(min_codepoint=32, codec="utf-8"), min_size=1),
)
def test_a_written_file_gives_the_same_settings(tmp_path_factory, recipe, choices, name):
    words = ["bin", "--recipe", recipe, f"--save-dir=./{name}", *" ".join(choices).split()]
    settings = with_recipe(parse_args(words))
    again = loaded(tmp_path_factory.mktemp("config"), config_text(explicit_values(settings)))
    before, after = values(settings), values(again)
    changed = [key for key in before if before[key] != after[key]]
    for key in changed:  # only what the choices left without meaning may be dropped
        with pytest.raises(InputError, match=r"means nothing|different formats"):
            Sources({**explicit_values(again), key: getattr(settings, key)}).checked()


def test_inherited_sizes_are_written_out():
    inherited = {"arch": "transformer_tiny", "encoder_embed_dim": 32, "decoder_embed_dim": 64}
    again = Sources(
        explicit_values(Sources({"data": "bin"}, inherited=inherited).checked())
    ).checked()
    assert (again.encoder_embed_dim, again.decoder_embed_dim) == (32, 64)

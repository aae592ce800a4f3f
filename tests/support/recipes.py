"""Published fairseq command lines, word for word, and what Google's CI reads from their logs."""

import re
import shlex

from tests.support.commands import seqtrain
from tests.support.corpora import write_corpus

# Appended to a recipe. Nothing else about it changes.
SMALL_MODEL = shlex.split(
    """--encoder-embed-dim 16 --decoder-embed-dim 16 --encoder-ffn-embed-dim 16
    --decoder-ffn-embed-dim 16 --encoder-attention-heads 1 --decoder-attention-heads 1
    --encoder-layers 1 --decoder-layers 1"""
)

# GoogleCloudPlatform/ml-testing-accelerators, tests/pytorch/nightly/fs-transformer.libsonnet
GOOGLE_TRAIN = shlex.split(
    """--metrics_debug --arch=transformer_vaswani_wmt_en_de_big --max-target-positions=64
    --attention-dropout=0.1 --no-progress-bar --criterion=label_smoothed_cross_entropy
    --source-lang=en --lr-scheduler=inverse_sqrt --min-lr=1e-09
    --skip-invalid-size-inputs-valid-test --target-lang=de --label-smoothing=0.1
    --update-freq=1 --optimizer=adam --adam-betas '(0.9,0.98)' --warmup-init-lr=1e-07
    --lr=0.0005 --warmup-updates=4000 --share-all-embeddings --dropout=0.3 --weight-decay=0.0
    --num_cores=8"""
)
GOOGLE_FULL = shlex.split(
    """--log_steps=200 --train-subset=train --valid-subset=valid --input_shapes 256x64 512x32
    --save-interval=5 --max-epoch=25"""
)
GOOGLE_FUNCTIONAL = shlex.split(
    """--log_steps=10 --input_shapes 128x64 --train-subset=valid --valid-subset=test --no-save
    --max-epoch=1"""
)
GOOGLE_CHECKPOINT = shlex.split(
    "--log_steps=10 --input_shapes 128x64 --train-subset=test --save-interval=1"
)
GOOGLE_GENERATE = shlex.split(
    "--remove-bpe --quiet --lenpen 0.6 --beam 4 --skip-invalid-size-inputs-valid-test"
)

# fairseq's examples/translation and examples/scaling_nmt
_BOTH = """--optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0 --lr 5e-4
    --lr-scheduler inverse_sqrt --warmup-updates 4000 --dropout 0.3
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1"""
IWSLT_TRAIN = shlex.split(
    _BOTH
    + """ --arch transformer_iwslt_de_en --share-decoder-input-output-embed --weight-decay 0.0001
    --max-tokens 4096 --eval-bleu --eval-bleu-args '{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}'
    --eval-bleu-detok moses --eval-bleu-remove-bpe --eval-bleu-print-samples
    --best-checkpoint-metric bleu --maximize-best-checkpoint-metric"""
)
IWSLT_GENERATE = shlex.split("--batch-size 128 --beam 5 --remove-bpe")
WMT_PREPROCESS = shlex.split("--nwordssrc 32768 --nwordstgt 32768 --joined-dictionary")
WMT_TRAIN = shlex.split(
    _BOTH
    + """ --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --warmup-init-lr 1e-07
    --weight-decay 0.0 --max-tokens 3584 --fp16"""
)
WMT_GENERATE = shlex.split("--beam 4 --lenpen 0.6 --remove-bpe")


def googles_bleu(log):
    """The whole part of the third `=` field of the last line with BLEU in it."""
    line = [line for line in log.splitlines() if "BLEU" in line][-1]
    return int(line.split("=")[2].split(".")[0])


def googles_wps(log):
    """The digits after the last `| wps `."""
    return int(re.findall(r"\| wps ([0-9]*)", log)[-1])


def preprocess_english_german(folder, *flags):
    write_corpus(folder, train=40, valid=8, test=4)
    for path in list(folder.iterdir()):
        path.rename(path.with_suffix({".src": ".en", ".tgt": ".de"}[path.suffix]))
    splits = [word for s in ("train", "valid", "test") for word in (f"--{s}pref", folder / s)]
    languages = "--source-lang", "en", "--target-lang", "de"
    seqtrain(
        "preprocess", *languages, *splits, "--destdir", folder / "bin", "--workers", 20, *flags
    )
    return folder / "bin"

"""fairseq's flags that do nothing here, and those that are refused, with what to do instead."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.declarations import no_op
from seqtrain.config.options import Options

_ONE_PROCESS = "this command is one process"


@dataclass(kw_only=True)
class _EveryCommand(Options):
    """Accepted for fairseq's sake."""

    empty_cache_freq: int = no_op(0, "device memory is left to torch")
    fp16_no_flatten_grads: bool = no_op(False, "the layout of gradients changes no result")
    on_cpu_convert_precision: bool = no_op(False, "where weights are cast changes no result")
    reset_logging: bool = no_op(False, "there is no Hydra logging to reset")
    use_plasma_view: bool = no_op(False, "data files are mapped into memory")
    plasma_path: str | None = no_op(None, "data files are mapped into memory", path="PATH")


@dataclass(kw_only=True)
class _WithBatches(_EveryCommand):
    """Accepted for fairseq's sake."""

    required_seq_len_multiple: int = no_op(1, "padding changes no result")


@dataclass(kw_only=True)
class NoOpOptions(_WithBatches):
    """Accepted for fairseq's sake."""

    use_old_adam: bool = no_op(False, "there is one Adam, and it has fairseq's formula")
    fixed_validation_seed: int | None = no_op(None, "validation draws nothing at random")
    write_checkpoints_asynchronously: bool = no_op(
        False, "checkpoints are always written in the background", aliases=["--save-async"]
    )
    load_checkpoint_on_all_dp_ranks: bool = no_op(False, "every worker reads the checkpoint")
    min_params_to_wrap: int = no_op(100_000_000, "fully_sharded always shards each layer")
    not_fsdp_flatten_parameters: bool = no_op(False, "fully_sharded never flattens parameters")


@dataclass(kw_only=True)
class InferenceNoOpOptions(_WithBatches):
    """Accepted for fairseq's sake."""

    distributed_world_size: int = no_op(1, _ONE_PROCESS)
    ddp_backend: str | None = no_op(None, _ONE_PROCESS, metavar="NAME")
    bucket_cap_mb: float = no_op(25.0, _ONE_PROCESS)
    find_unused_parameters: bool = no_op(False, _ONE_PROCESS)
    fast_stat_sync: bool = no_op(False, _ONE_PROCESS)
    broadcast_buffers: bool = no_op(False, _ONE_PROCESS)
    all_gather_list_size: int = no_op(16384, _ONE_PROCESS)


@dataclass(kw_only=True)
class PreprocessNoOpOptions(_EveryCommand):
    """Accepted for fairseq's sake."""

    log_format: Literal["tqdm", "simple", "json", "none"] | None = no_op(None, "nothing is trained")
    log_interval: int = no_op(100, "nothing is trained")
    all_gather_list_size: int = no_op(16384, "nothing is trained")


_SHARD = "To spread a large model over GPUs in training, use --ddp-backend fully_sharded."
_LEAVE_OUT = "Leave the flag out."

_LACKING = {
    # Running and logging
    "aim-repo aim-run-hash azureml-logging tbmf-wrapper": (
        "Use --tensorboard-logdir or --wandb-project, or read metrics.jsonl."
    ),
    "suppress-crashes": "Read the exit status, which tells the kinds of failure apart.",
    "pad eos unk": f"The ids of the special symbols are fixed. {_LEAVE_OUT}",
    # Data
    "raw-text": "Use --dataset-impl raw.",
    "lazy-load": f"The format of the data is recognised, and it is read lazily. {_LEAVE_OUT}",
    "align-suffix alignfile load-alignments": (
        "seqtrain does not train on word alignments. --print-alignment needs none."
    ),
    "langtoks langtoks-specs extra-data extra-lang-pairs": (
        "Choose language tokens with --encoder-langtok and --decoder-langtok, and give all "
        "directions to --lang-pairs."
    ),
    "moses-source-lang moses-target-lang": "Moses follows --source-lang and --target-lang.",
    "num-batch-buckets": "To limit the shapes of batches, use --input-shapes or --pack.",
    "curriculum grouped-shuffling update-epoch-batch-itr update-ordered-indices-seed "
    "fix-batches-to-gpus": f"Batches are shuffled every epoch, by --seed alone. {_LEAVE_OUT}",
    "skip-remainder-batch": f"An epoch's last, smaller update is always made. {_LEAVE_OUT}",
    "max-valid-steps nval": "Name a smaller --valid-subset; every pair in it counts.",
    # Model
    "adaptive-input adaptive-softmax-cutoff adaptive-softmax-dropout adaptive-softmax-factor "
    "tie-adaptive-weights tie-adaptive-proj": (
        "The softmax covers the whole dictionary. Make that smaller with subwords "
        "(preprocess --spm-vocab-size)."
    ),
    "char-inputs": "To let the encoder see spelling, use --encoder-char-ngrams.",
    "decoder-input-dim decoder-output-dim": "Set the one width with --decoder-embed-dim.",
    "no-cross-attention cross-self-attention no-decoder-final-norm base-layers base-sublayers "
    "base-shuffle layer-wise-attention": (
        f"seqtrain has only the standard Transformer layer. {_LEAVE_OUT}"
    ),
    "encoder-xformers-att-config decoder-xformers-att-config": (
        f"Attention uses torch's own fused kernels. {_LEAVE_OUT}"
    ),
    "quantization-config-path quant-noise-pq quant-noise-pq-block-size quant-noise-scalar": (
        "Quantise after training, by way of `seqtrain export --format ctranslate2`."
    ),
    "export": "Use `seqtrain export` on a checkpoint.",
    "offload-activations": "To save memory, use --checkpoint-activations.",
    # Loss and optimiser
    "fp16-adam-stats": "Adam's state is fp32. To save memory, use --zero-sharding os.",
    "amp-batch-retries": f"An update that overflows is skipped and counted. {_LEAVE_OUT}",
    "ema-seed-model": f"The average starts from the model that is trained. {_LEAVE_OUT}",
    # Many workers
    "model-parallel-size pipeline-model-parallel pipeline-balance pipeline-devices pipeline-chunks "
    "pipeline-encoder-balance pipeline-encoder-devices pipeline-decoder-balance "
    "pipeline-decoder-devices pipeline-checkpoint cpu-offload": _SHARD,
    "use-bmuf block-lr block-momentum global-sync-iter warmup-iterations use-nbm average-sync "
    "slowmo-momentum slowmo-base-algorithm localsgd-frequency ddp-comm-hook": (
        "Workers sum their gradients in fp32 at every update. To communicate less, raise "
        "--update-freq."
    ),
    # Checkpoints
    "continue-once": "Use --restore-file; a job that finds its own checkpoint resumes from that.",
    "optimizer-overrides": "Pass the optimiser's flags directly; they also apply on a resume.",
    "checkpoint-suffix": "Give each run a --save-dir of its own.",
    "checkpoint-shard-count use-sharded-state": f"A checkpoint is always one file. {_LEAVE_OUT}",
    # Decoding
    "match-source-len": "Bound the length with --min-len, --max-len-a and --max-len-b.",
    "lm-path lm-weight": "Write an --nbest list, and rescore it with the language model.",
    "iter-decode-eos-penalty iter-decode-max-iter iter-decode-force-max-iter iter-decode-with-beam "
    "iter-decode-with-external-reranker retain-iter-history print-step decoding-format": (
        f"It serves non-autoregressive models, which seqtrain does not have. {_LEAVE_OUT}"
    ),
    "no-seed-provided": "Sampling always follows --seed. Pass another one for other samples.",
    "eos-token": f"A translation always ends at </s>. {_LEAVE_OUT}",
    "sacrebleu-char-level": "Use --sacrebleu-tokenizer char.",
}

# fairseq offers most flags to every command. These commands take the flags, and never read them.
# NAME= takes a value, and NAME? may.
_IGNORED = {
    "preprocess": """
        log-file= tpu fp16 bf16 memory-efficient-fp16 memory-efficient-bf16 user-dir=
        model-parallel-size= quantization-config-path= criterion=
    """,
    "preprocess train validate": "scoring=",
    "preprocess train validate interactive": """
        wer-tokenizer= wer-remove-punct wer-char-level wer-lowercase
    """,
    "preprocess validate generate interactive": """
        tensorboard-logdir= wandb-project= aim-repo= aim-run-hash= azureml-logging profile amp
        amp-init-scale= amp-scale-window= amp-batch-retries= fp16-init-scale= fp16-scale-window=
        fp16-scale-tolerance= min-loss-scale= threshold-loss-scale= optimizer= lr-scheduler=
    """,
    "train validate": "gen-subset= num-shards= shard-id=",
    "train validate interactive": """
        sacrebleu-tokenizer= sacrebleu-lowercase sacrebleu-char-level pad= eos= unk=
    """,
    "validate": """
        tokenizer= moses-no-dash-splits moses-no-escape bpe= bpe-codes= bpe-separator=
        sentencepiece-model= post-process? remove-bpe? quiet results-path=
    """,
    "validate generate": "sentencepiece-enable-sampling sentencepiece-alpha=",
    "validate generate interactive": """
        train-subset= validate-interval= validate-interval-updates= validate-after-updates=
        fixed-validation-seed= disable-validation max-valid-steps= nval= curriculum=
        grouped-shuffling update-epoch-batch-itr= update-ordered-indices-seed num-batch-buckets=
        load-alignments force-anneal= lr-shrink= warmup-updates= distributed-num-procs=
        distributed-rank= distributed-backend= distributed-init-method= distributed-port=
        device-id= local-rank= distributed-no-spawn gradient-as-bucket-view heartbeat-timeout=
        nprocs-per-node= zero-sharding= no-reshard-after-forward fp32-reduce-scatter
        not-fsdp-flatten-parameters cpu-offload ddp-comm-hook= fix-batches-to-gpus
        slowmo-momentum= slowmo-base-algorithm= localsgd-frequency=
    """,
    "generate interactive": """
        criterion= valid-subset= combine-valid-subsets combine-val ignore-unused-valid-subsets
        max-tokens-valid= batch-size-valid= max-sentences-valid= eval-bleu eval-bleu-args=
        eval-bleu-detok= eval-bleu-detok-args= eval-tokenized-bleu eval-bleu-remove-bpe?
        eval-bleu-print-samples save-dir= restore-file= continue-once= finetune-from-model=
        reset-dataloader reset-lr-scheduler reset-meters reset-optimizer optimizer-overrides=
        save-interval= save-interval-updates= keep-interval-updates=
        keep-interval-updates-pattern= keep-last-epochs= keep-best-checkpoints= no-save
        no-epoch-checkpoints no-last-checkpoints no-save-optimizer-state best-checkpoint-metric=
        maximize-best-checkpoint-metric patience= load-checkpoint-on-all-dp-ranks
        write-checkpoints-asynchronously save-async iter-decode-eos-penalty= iter-decode-max-iter=
        iter-decode-force-max-iter iter-decode-with-beam= iter-decode-with-external-reranker
        decoding-format= eos-token=
    """,
}
_WORD_COUNTS: dict[str, int | str] = {"=": 1, "?": "?"}

# A command that neither reads nor ignores one of these flags says which command it belongs to.
_OF_ANOTHER_COMMAND = {
    "train": """
        tensorboard-logdir wandb-project fp16-init-scale fp16-scale-window fp16-scale-tolerance
        min-loss-scale threshold-loss-scale amp criterion optimizer lr-scheduler force-anneal
        lr-shrink warmup-updates train-subset valid-subset combine-valid-subsets combine-val
        ignore-unused-valid-subsets validate-interval validate-interval-updates
        validate-after-updates fixed-validation-seed disable-validation max-tokens-valid
        batch-size-valid max-sentences-valid distributed-num-procs distributed-rank
        distributed-backend distributed-init-method distributed-port device-id local-rank
        distributed-no-spawn gradient-as-bucket-view heartbeat-timeout nprocs-per-node
        zero-sharding no-reshard-after-forward fp32-reduce-scatter not-fsdp-flatten-parameters
        save-dir restore-file finetune-from-model reset-dataloader reset-lr-scheduler reset-meters
        reset-optimizer save-interval save-interval-updates keep-interval-updates
        keep-interval-updates-pattern keep-last-epochs keep-best-checkpoints no-save
        no-epoch-checkpoints no-last-checkpoints no-save-optimizer-state best-checkpoint-metric
        maximize-best-checkpoint-metric patience load-checkpoint-on-all-dp-ranks
        write-checkpoints-asynchronously save-async eval-bleu eval-bleu-args eval-bleu-detok
        eval-bleu-detok-args eval-tokenized-bleu eval-bleu-remove-bpe eval-bleu-print-samples
        sentencepiece-enable-sampling sentencepiece-alpha log-file tpu fp16 bf16
        memory-efficient-fp16 memory-efficient-bf16 momentum weight-decay wd fa profile
        amp-init-scale amp-scale-window
    """,
    "generate": """
        gen-subset num-shards shard-id scoring sacrebleu-tokenizer sacrebleu-lowercase
        post-process remove-bpe quiet results-path tokenizer moses-no-dash-splits moses-no-escape
        bpe bpe-codes bpe-separator sentencepiece-model
    """,
}


def _by_flag(by_names: dict[str, str]) -> dict[str, str]:
    return {f"--{name}": text for names, text in by_names.items() for name in names.split()}


LACKING = _by_flag(_LACKING)
HOME_COMMANDS = _by_flag({names: command for command, names in _OF_ANOTHER_COMMAND.items()})


def ignored_flags(command: str) -> dict[str, int | str]:
    """Return the flags that this command accepts and ignores, each with argparse's nargs."""
    return {
        f"--{word.rstrip('=?')}": _WORD_COUNTS.get(word[-1], 0)
        for commands, words in _IGNORED.items()
        if command in commands.split()
        for word in words.split()
    }


def advice_for(flag: str) -> str | None:
    if flag in HOME_COMMANDS:
        return f"It belongs to `seqtrain {HOME_COMMANDS[flag]}`. Leave it out here."
    return LACKING.get(flag)

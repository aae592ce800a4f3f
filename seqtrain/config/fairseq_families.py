"""The flags and choices of fairseq 0.12.2's other tasks and model families, to refuse by name."""

SCOPE = "seqtrain has fairseq's encoder-decoder Transformer, for translation."

# A flag that several families have is listed under the first.
_FLAGS = {
    "language models": """
        sample-break-mode tokens-per-sample output-dictionary-size self-target future-target
        past-target add-bos-token shorten-method shorten-data-split-list pad-to-fixed-length
        pad-to-fixed-bsz multilang-sampling-alpha baseline-model-langs baseline-model
        lang-to-offline-shard-ratio character-embeddings character-filters character-embedding-dim
        char-embedder-highway-layers adaptive-input-factor adaptive-input-cutoff scale-fc scale-attn
        scale-heads scale-resids embed-dim num-attention-heads num-layers
    """,
    "masked language models and classifiers": """
        monolingual-langs shuffle mask-prob leave-unmasked-prob random-token-prob
        freq-weighted-replacement mask-whole-words mask-multiple-length mask-stdev
        include-target-tokens num-classes init-token separator-token no-shuffle
        add-prev-output-tokens max-positions break-mode shuffle-dataset max-option-length
        act-dropout share-encoder-input-output-embed num-segment sentence-class-num sent-loss
        apply-bert-init pooler-activation-fn pooler-dropout load-checkpoint-heads
        untie-weights-roberta spectral-norm-classification-head mha-reg-scale-factor
        ffn-reg-scale-factor mha-heads-to-keep ffn-blocks-to-remove pretrained-mlm-checkpoint
        pretrained-decoder hack-layernorm-embedding masked-lm-only nsp-loss-weight
        classification-head-name regression-target save-predictions ranking-head-name
    """,
    "denoising pretraining (BART)": """
        mask mask-random insert permute rotate poisson-lambda permute-sentences mask-length
        replace-length add-lang-token no-whole-word-mask-langs
    """,
    "tasks that start from XLM": """
        pretrained-xlm-checkpoint init-encoder-only init-decoder-only
    """,
    "LSTM models": """
        encoder-hidden-size encoder-bidirectional decoder-hidden-size decoder-out-embed-dim
        decoder-attention encoder-dropout-in encoder-dropout-out decoder-dropout-in
        decoder-dropout-out residuals
    """,
    "convolutional models": """
        input-dropout encoder-conv-dim decoder-conv-dim encoder-kernel-size-list
        decoder-kernel-size-list encoder-glu decoder-glu encoder-conv-type decoder-conv-type
        weight-softmax weight-dropout share-input-output-embed self-attention
        multihead-attention-nheads multihead-self-attention-nheads encoder-attention
        encoder-attention-nheads project-input gated-attention downsample pretrained-checkpoint
        pretrained
    """,
    "non-autoregressive models": """
        noise src-embedding-copy pred-length-offset sg-length-pred length-loss-factor
        crf-lowrank-approx crf-beam-approx word-ins-loss-factor train-step dae-ratio
        stochastic-approx early-exit no-share-discriminator no-share-maskpredictor
        share-discriminator-maskpredictor sampling-for-deletion label-tau
    """,
    "models with an encoder or decoder for each language": """
        share-encoder-embeddings share-decoder-embeddings share-encoders share-decoders
    """,
    "back-translation during training": """
        mono-langs valid-lang-pairs max-word-shuffle-distance word-dropout-prob word-blanking-prob
        lambda-bt lambda-dae generate-one-by-one lambda-parallel-config lambda-denoising-config
        lambda-otf-bt-config bt-max-len-a bt-max-len-b bt-beam-size
    """,
    "supervised alignments": """
        alignment-heads alignment-layer full-context-alignment alignment-lambda
    """,
    "simultaneous translation": """
        config-yaml latency-avg-weight latency-var-weight latency-avg-type latency-var-type
        latency-gather-method latency-update-after
    """,
    "model parallelism": "num-embedding-chunks no-final-layer-norm",
    "benchmarks": "dict-size dataset-size src-len tgt-len",
    "composite losses": """
        underlying-criterion loss-weights log-keys
    """,
    "other optimisers": """
        adadelta-rho adadelta-eps anneal-eps adamax-betas adamax-eps no-bias-correction groups
        lamb-betas lamb-eps
    """,
    "other tokenizers": """
        sentencepiece-model-path bpe-cased bpe-vocab-file bpe-merges bpe-vocab
        bpe-add-prefix-space
    """,
    "other scores": """
        bert-score-lang
    """,
    "speech models": """
        max-token-duration ignore-duration-input discrete-duration ignore-f0-input discrete-f0
        log-f0 normalize-f0-mean normalize-f0-std interpolate-f0 stream-shifts fine-tuning labels
        label-dir label-rate sample-rate normalize enable-padding max-keep-size max-sample-size
        min-sample-size single-target random-crop pad-audio binarized-dataset
        precompute-mask-indices inferred-w2v-config text-compression-level n-frames-per-step
        eos-prob-threshold eval-inference eval-tb-nsample vocoder spec-bwd-max-iter eval-wer
        eval-wer-tokenizer eval-wer-post-process autoregressive target-is-code target-code-size
        multitask-config-yaml eval-args mcd-normalize-type infer-target-lang do-chunk chunk-bound
        chunk-init chunk-incr add-eos dedup ref-fpu prediction-steps sample-distance
        cross-sample-negatives num-negatives conv-feature-layers conv-aggregator-layers
        dropout-features dropout-agg aggregator gru-dim no-conv-bias agg-zero-pad
        skip-connections-feat skip-connections-agg residual-scale log-compression balanced-classes
        project-features non-affine-group-norm offset activation vq-type vq-vars vq-groups vq-dim
        vq-depth combine-groups vq-temp vq-gamma extractor-mode layer-type dropout-input final-dim
        layer-norm-first conv-bias logit-temp quantize-targets quantize-input same-quantizer
        target-glu feature-grad-mult quantizer-depth quantizer-factor latent-vars latent-groups
        latent-dim mask-selection mask-other no-mask-overlap mask-min-space require-same-masks
        mask-dropout mask-channel-length mask-channel-prob mask-channel-before
        mask-channel-selection mask-channel-other no-mask-channel-overlap mask-channel-min-space
        negatives-from-everywhere codebook-negatives conv-pos conv-pos-groups pos-conv-depth
        latent-temp crop-seq-to-multiple depthwise-conv-kernel-size attn-type pos-enc-type w2v-path
        no-pretrained-weights final-dropout apply-mask freeze-finetune-updates layerdrop w2v-args
        blank-weight blank-mode decoder-dropout decoder-attention-dropout decoder-activation-dropout
        untie-final-proj skip-masked skip-nomask encoder-dropout encoder-conv-layers
        encoder-conv-kernel-size encoder-lstm-layers attention-dim attention-conv-dim
        attention-conv-kernel-size prenet-dropout prenet-layers prenet-dim postnet-dropout
        postnet-layers postnet-conv-dim postnet-conv-kernel-size init-attn-c attention-use-cumprob
        zoneout decoder-lstm-layers decoder-lstm-dim output-frame-dim speaker-embed-dim
        encoder-transformer-layers decoder-transformer-layers fft-hidden-dim fft-kernel-size
        var-pred-n-bins var-pred-hidden-dim var-pred-kernel-size var-pred-dropout add-postnet
        mask-unit-seg-prob mask-unit-seg-leng mask-unit-seg-type mask-dur-prob mask-dur-seg-prob
        mask-dur-seg-leng mask-dur-seg-type mask-f0-prob mask-f0-seg-prob mask-f0-seg-leng
        mask-f0-seg-type input-layers in-channels conv-layers num-blstm-layers lstm-size
        decoder-hidden-dim decoder-num-layers output-layer-dim load-pretrained-encoder-from
        load-pretrained-decoder-from input-feat-per-channel conv-out-channels conv-kernel-sizes
        conv-channels encoder-freezing-updates encoder-proj remove-weight-norm finetune-w2v-params
        w2v-freezing-updates adaptor-n-layers adaptor-kernel-size adaptor-stride adaptor-layerdrop
        adaptor-layernorm adaptor-proj finetune-decoder-params input-channels zero-infinity
        wer-kenlm-model wer-lexicon wer-lm-weight wer-word-score wer-args ctc-weight
        pred-masked-weight pred-nomask-weight bce-pos-weight use-guided-attention-loss
        guided-attention-loss-sigma infonce
    """,
}
# An architecture here covers all architectures whose names begin with it.
_CHOICES = {
    "language models": """
        task=language_modeling task=multilingual_language_modeling arch=transformer_lm arch=hf_gpt2
        criterion=adaptive_loss
    """,
    "masked language models and classifiers": """
        task=cross_lingual_lm task=masked_lm task=sentence_prediction
        task=sentence_prediction_adapters task=legacy_masked_lm task=multilingual_masked_lm
        task=sentence_ranking arch=masked_lm arch=roberta arch=roberta_enc_dec arch=camembert
        arch=gottbert arch=xlmr arch=xmod criterion=legacy_masked_lm_loss criterion=masked_lm
        criterion=sentence_prediction criterion=sentence_prediction_adapters
        criterion=sentence_ranking arch=bert_base arch=bert_large arch=xlm_base arch=xlm
    """,
    "denoising pretraining (BART)": """
        task=denoising task=multilingual_denoising
    """,
    "tasks that start from XLM": """
        task=translation_from_pretrained_xlm arch=transformer_from_pretrained_xlm
    """,
    "LSTM models": "arch=lstm arch=lstm_lm",
    "convolutional models": """
        arch=lightconv arch=lightconv_lm arch=fconv arch=fconv_lm arch=fconv_self_att
    """,
    "non-autoregressive models": """
        task=translation_lev arch=nonautoregressive_transformer arch=nacrf_transformer
        arch=iterative_nonautoregressive_transformer arch=cmlm_transformer
        arch=levenshtein_transformer arch=insertion_transformer criterion=nat_loss
    """,
    "models with an encoder or decoder for each language": """
        task=multilingual_translation arch=multilingual_transformer
    """,
    "back-translation during training": """
        task=online_backtranslation task=semisupervised_translation
    """,
    "supervised alignments": """
        arch=transformer_align criterion=label_smoothed_cross_entropy_with_alignment
        arch=transformer_wmt_en_de_big_align
    """,
    "simultaneous translation": """
        task=simul_speech_to_text task=simul_text_to_text
        criterion=latency_augmented_label_smoothed_cross_entropy
    """,
    "model parallelism": """
        arch=pipeline_parallel_transformer arch=model_parallel_transformer
        arch=model_parallel_transformer_lm arch=model_parallel_roberta
        criterion=vocab_parallel_cross_entropy arch=transformer_iwslt_de_en_pipeline_parallel
        arch=transformer_wmt_en_de_big_pipeline_parallel arch=transformer_lm_megatron
        arch=transformer_lm_megatron_11b
    """,
    "benchmarks": """
        task=dummy_lm task=dummy_masked_lm task=dummy_mt arch=dummy_model
    """,
    "composite losses": "criterion=composite_loss criterion=model",
    "other optimisers": """
        optimizer=adadelta optimizer=adamax optimizer=composite optimizer=cpu_adam optimizer=lamb
        lr_scheduler=pass_through
    """,
    "other tokenizers": """
        tokenizer=nltk bpe=byte_bpe bpe=bytes bpe=characters bpe=bert bpe=hf_byte_bpe
    """,
    "other scores": """
        scoring=bert_score scoring=meteor
    """,
    "speech models": """
        task=speech_unit_modeling task=speech_to_text task=hubert_pretraining task=audio_pretraining
        task=text_to_speech task=audio_finetuning task=speech_to_speech task=frm_text_to_speech
        arch=wav2vec arch=wav2vec2 arch=wav2vec_ctc arch=wav2vec_seq2seq arch=hubert arch=hubert_ctc
        arch=tacotron_2 arch=tts_transformer arch=fastspeech2 arch=transformer_ulm arch=s2t_berard
        arch=convtransformer arch=s2t_transformer arch=xm_transformer arch=s2t_conformer
        arch=s2ut_transformer arch=s2spect_transformer arch=s2ut_conformer criterion=ctc
        criterion=fastspeech2 criterion=hubert criterion=label_smoothed_cross_entropy_with_ctc
        criterion=tacotron2 criterion=speech_to_unit criterion=speech_to_spectrogram
        criterion=speech_unit_lm_criterion criterion=wav2vec
    """,
}

FAMILY_OF_FLAG = {f"--{flag}": family for family, flags in _FLAGS.items() for flag in flags.split()}
_FAMILY_OF_CHOICE = {word: family for family, words in _CHOICES.items() for word in words.split()}


def family_of_choice(option: str, value: object) -> str | None:
    """Return the family of a choice, such as "LSTM models" for arch=lstm_luong_wmt_en_de."""
    word = f"{option}={value}"
    while option == "arch" and word not in _FAMILY_OF_CHOICE and "_" in word:
        word = word.rpartition("_")[0]
    return _FAMILY_OF_CHOICE.get(word)

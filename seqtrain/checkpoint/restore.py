"""Loads a model from a checkpoint, ready to decode or to be validated."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.declarations import names_in
from seqtrain.config.model import LayerSelection, ModelOptions
from seqtrain.config.multilingual import TASKS, MultilingualOptions
from seqtrain.config.parser import build, integers
from seqtrain.data.text_profile import TextProfile
from seqtrain.errors import InputError
from seqtrain.finetune.prune import pruned
from seqtrain.interop.fairseq.vocabulary import with_language_tokens, with_vocabulary
from seqtrain.io.files import Location
from seqtrain.model.checkpoint import Progress
from seqtrain.model.state import load_state
from seqtrain.model.transformer import Transformer
from seqtrain.text.languages import Languages
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    model: Transformer
    """The model is on the CPU, in eval mode."""
    vocabulary: Vocabulary
    settings: dict[str, Any]
    progress: Progress
    text_profile: TextProfile
    is_published: bool
    """Whether another toolkit trained it. seqtrain's own exports do not count."""
    parts: dict[str, Any]
    """The checkpoint's parts."""


def load_model(
    url: Location,
    *,
    vocabulary: Vocabulary | None = None,
    overrides: dict[str, Any] | None = None,
    flags: MultilingualOptions | None = None,
) -> LoadedModel:
    """Load a model. `vocabulary` is the data directory's, for a checkpoint that has none."""
    name = str(url)
    checkpoint, overrides = load_checkpoint(url, "weights"), dict(overrides or {})
    if flags is None or "task" not in flags.given:  # As in fairseq, --task says how to decode.
        require_known_task(checkpoint.settings.get("task"), name)
    checkpoint = pruned(checkpoint, _pop_layer_selection(overrides), name)
    if checkpoint.vocabulary is None:
        if vocabulary is None:
            problem = "this checkpoint comes from fairseq, and holds no dictionaries."
            raise InputError(
                problem, "Give the data directory that it was trained on as well.", name
            )
        vocabulary = with_language_tokens(
            vocabulary, checkpoint, flags or MultilingualOptions(), name
        )
        checkpoint = with_vocabulary(checkpoint, vocabulary, name)
    assert checkpoint.vocabulary is not None
    if flags is not None:
        _require_agreement(checkpoint.vocabulary.languages, flags, name)
    settings = _overridden(checkpoint.settings, overrides)
    options = ModelOptions.from_dict(settings)
    options.validate()
    model = Transformer(options, checkpoint.vocabulary, seed=None)
    load_state(model, checkpoint.model, name)
    profile = TextProfile.from_state(checkpoint.parts.get("data", {}))
    is_published = not checkpoint.run_id and profile.longest_target is None
    return LoadedModel(
        model.eval(),
        checkpoint.vocabulary,
        settings,
        checkpoint.progress,
        profile,
        is_published,
        checkpoint.parts,
    )


def _require_agreement(languages: Languages | None, flags: MultilingualOptions, url: str) -> None:
    if languages is not None:
        languages.require_agreement(flags)
    elif flags.encoder_langtok or flags.decoder_langtok:
        remedy = "Leave out --encoder-langtok and --decoder-langtok."
        raise InputError("this model was trained without language tokens.", remedy, url)


def require_known_task(task: str | None, url: str) -> None:
    """Refuse fairseq's other tasks, which may add tokens to a sentence or search differently."""
    if task not in (None, *TASKS):
        raise InputError(
            f"this model was trained for fairseq's task {task}, which seqtrain lacks, so it might "
            "be decoded differently than in fairseq.",
            "If that task reads and decodes text as `translation` does, add --task translation.",
            url,
        )


def _pop_layer_selection(overrides: dict[str, Any]) -> LayerSelection:
    given = {}
    for name in names_in(LayerSelection) & overrides.keys():
        if (value := overrides.pop(name)) is None:
            continue
        try:
            given[name] = integers(str(value))
        except ValueError:
            problem = f"--model-overrides sets {name} to {value!r}."
            raise InputError(problem, "It takes a value such as '0,2,4'.") from None
    return build(LayerSelection, given)


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    model = ModelOptions().to_dict()
    for name, value in overrides.items():
        if name in model:
            kind = (int, float) if isinstance(model[name], float) else type(model[name])
            if model[name] is not None and not isinstance(value, kind):
                raise InputError(
                    f"--model-overrides sets {name} to {value!r}.",
                    f"It takes a value such as {model[name]!r}.",
                )
        elif name in settings:
            logger.warning(
                "--model-overrides: %s is not a setting of the model; it has no effect", name
            )
        else:
            nearest = difflib.get_close_matches(name, model, n=1)
            raise InputError(
                f"--model-overrides names {name!r}, which is not a setting of the model.",
                f"Did you mean {nearest[0]!r}?" if nearest else "",
            )
    return {**settings, **{name: overrides[name] for name in overrides if name in model}}

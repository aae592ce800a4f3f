"""Keeps a base model's search settings only where the new training text agrees with them."""

from dataclasses import replace

from seqtrain.config.sources import Sources
from seqtrain.config.train import TrainConfig
from seqtrain.data.directory import DataDirectory
from seqtrain.decode.length_limits import without_contradicted
from seqtrain.plan.data import JobData
from seqtrain.plan.start import Start


def fit_search_defaults(sources: Sources, start: Start, data: JobData) -> Sources:
    """A resumed run keeps what it inherited, and the user's --search-defaults always stay."""
    inherited = sources.inherited.get("search_defaults")
    if not inherited or start.resumes or "search_defaults" in sources.flags:
        return sources
    cfg = TrainConfig.of(sources.merged(), data.location)
    directory, subset = DataDirectory(cfg.data), cfg.job.train_subset
    datasets = [
        shard
        for direction in data.directions
        for location in directory.training_locations(subset, direction)[:1]
        for shard in directory.shards(subset, direction, location)
    ]
    model = (start.checkpoint and start.checkpoint.vocabulary) or data.vocabulary
    kept = without_contradicted(inherited, datasets, len(model.in_default_direction().forced_ids))
    return replace(sources, inherited={**sources.inherited, "search_defaults": kept})

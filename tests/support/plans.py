"""Plans jobs as `seqtrain train` does, for tests of the parts that carry a plan out."""

from seqtrain import parse_args
from seqtrain.config.sources import given_values
from seqtrain.data.directory import DataDirectory
from seqtrain.data.model_input import ModelInput
from seqtrain.data.tasks import build_task
from seqtrain.plan.job import plan_job


def flags_of(*words):
    return given_values(parse_args([str(word) for word in words]))


def plan_of(*words):
    return plan_job(flags_of(*words))


def task_of(*words):
    plan = plan_of(*words)
    cfg = plan.config
    data = ModelInput(DataDirectory(cfg.data), plan.vocabulary, cfg.model.max_source_positions)
    return cfg, build_task(cfg, data)

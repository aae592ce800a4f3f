"""Decides all that `train` will do, before any worker starts. Begin with `job.plan_job`."""

"""Decides everything that `train` will do, before any worker starts. See `job.plan_job`."""

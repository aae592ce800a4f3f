"""`seqtrain pod`. It runs on the standard library alone, as scripts/launch_tpu_pod must."""

"""`seqtrain pod`. It imports only the standard library, so scripts/launch_tpu_pod can run it."""

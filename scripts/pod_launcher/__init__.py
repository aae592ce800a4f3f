"""The parts of scripts/launch_tpu_pod. They use the standard library only."""

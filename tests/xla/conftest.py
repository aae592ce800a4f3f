import os

# Tiny graphs gain nothing from optimisation, and compiling is what these tests spend time on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

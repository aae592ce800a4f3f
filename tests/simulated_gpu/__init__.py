"""A simulated GPU: tensors that say `cuda` and keep their numbers on the CPU.

It rests on private interfaces of the torch and Triton that requirements/main.txt pins. A Python
that has `site/` on its path starts with it, and so do that Python's children.
"""

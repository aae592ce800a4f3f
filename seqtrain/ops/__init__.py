"""The model's operations: each in a reference form, and in fast forms for CPU, CUDA and XLA."""

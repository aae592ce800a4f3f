"""Changes to a trained model for fine-tuning: new embedding rows, LoRA and fewer layers."""

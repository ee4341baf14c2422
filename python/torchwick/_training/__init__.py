"""What makes a training step small, and the parts of `torchwick finetune`."""

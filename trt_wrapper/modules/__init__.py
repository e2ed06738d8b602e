"""What a module holds, whether it has changed, and what PyTorch makes of a call to it."""

"""The classes, and the prompts that name them or click on them."""

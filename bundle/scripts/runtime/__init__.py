"""The loaded model, and a scan's way through it."""

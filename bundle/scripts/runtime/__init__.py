"""The loaded model, an open scan, and the job that takes a scan from its file to its result."""

"""Many scans: list them, skip what is complete, share out the rest, and account for everything in a summary."""

"""What is written beside a label map: its record, statistics and preview."""

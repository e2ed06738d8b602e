"""Many scans: listing them, sharing them among ranks, and their summary."""

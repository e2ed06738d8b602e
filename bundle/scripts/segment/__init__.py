"""From a scan to its labels: sliding windows, clicks and cohorts."""

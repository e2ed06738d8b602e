"""From a volume to labels on its own grid: resampling, sliding windows and clicks. Touches no file."""

"""Editing a scan's structures step by step, for the page, the command and Python alike."""

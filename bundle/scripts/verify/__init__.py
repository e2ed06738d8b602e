"""Checks our labels against stock MONAI's, on the user's own scan and weights."""

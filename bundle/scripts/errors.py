"""The error that users are meant to read."""


class Vista3dError(Exception):
    """A failure whose message names the cause and the remedy. The command prints it without a traceback."""

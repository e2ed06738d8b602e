"""The errors that users are meant to read."""

INTERRUPTED = "Interrupted. Finished results are kept."
"""What a command says on Ctrl-C."""


class Vista3dError(Exception):
    """A failure whose message names the cause and the remedy. The command prints it without a traceback."""


class InputError(Vista3dError):
    """A scan, prompt or setting is at fault. Other calls are not affected."""


class ResourceError(Vista3dError):
    """The weights, the memory, the disk or an optional package is lacking. The call may work once that is mended."""


class DeviceError(Vista3dError):
    """The GPU is absent or has failed. After a failure, only a new process can use it."""


class Cancelled(Vista3dError):
    """The caller set `cancel`."""

"""Run a command in a network namespace of its own: `python -m tests.isolated python -m benchmarks.cluster`.

Ray looks outside for its own address, and both it and the S3 client ask cloud metadata services. In here there is
only loopback. The processes have a namespace too, so none outlives the command.
"""

import os
import shlex
import socket
import subprocess
import sys

_AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
_UNSHARE = ["unshare", *_AS_ROOT, "--net", "--pid", "--kill-child", "--mount-proc"]
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true", "VISTA3D_ISOLATED": "1"}
# SIOCSIFFLAGS with IFF_UP, which is `ip link set lo up`. Few GPU images have `ip`.
_LOOPBACK_UP = 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'


def run_isolated(*command, **options):
    # The shell stays as the namespace's first process, and reaps what Ray orphans.
    script = f'{shlex.join([sys.executable, "-c", _LOOPBACK_UP])} && "$@"; exit $?'
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return subprocess.run([*_UNSHARE, "sh", "-c", script, "sh", *command], env=inherited | _ENVIRONMENT, **options)


def why_not_isolable():
    """None if this machine lets us make the namespaces."""
    try:
        probe = run_isolated("true", capture_output=True, text=True)
    except FileNotFoundError:
        return "there is no unshare"
    return probe.stderr.strip() or "unshare failed" if probe.returncode else None


def is_isolated():
    marked = all(os.environ.get(name) == value for name, value in _ENVIRONMENT.items())
    return marked and [name for _, name in socket.if_nameindex()] == ["lo"]


if __name__ == "__main__":
    sys.exit(run_isolated(*sys.argv[1:]).returncode)

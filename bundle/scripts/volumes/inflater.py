"""A script that inflates a gzip file on many cores, from standard input to standard output.

    python inflater.py RAPIDGZIP_FOLDER THREADS OFFSET SIZE

It writes the `SIZE` bytes that follow `OFFSET`. One more byte says that the stream ended there, with a right checksum.
"""

import sys

_STEP_BYTES = 1 << 20


def _inflate(threads: int, offset: int, size: int) -> None:
    import rapidgzip  # type: ignore[import-not-found]

    out = sys.stdout.buffer
    buffer = memoryview(bytearray(_STEP_BYTES))
    with rapidgzip.RapidgzipFile(sys.stdin.fileno(), parallelization=threads) as stream:
        stream.read(offset)
        for start in range(0, size, _STEP_BYTES):
            part = buffer[: size - start]
            if stream.readinto(part) < len(part):
                return
            out.write(part)
        if not stream.read(1):  # Reading past the end makes it check the CRC.
            out.write(b"\0")
            out.flush()


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    _inflate(*map(int, sys.argv[2:]))

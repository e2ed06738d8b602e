# The command and its server. docs/deployment.md says how to build and run this image.
# BASE is any Debian or Ubuntu image with Python 3.11 or later in its packages. CUDA comes with PyTorch.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/vista3d
ENV PATH=/opt/vista3d/bin:$PATH

# PyTorch is most of the image. In a layer of its own, it outlives changes to the source.
ARG TORCH=torch
ARG PIP_OPTIONS=
RUN pip install --no-cache-dir ${PIP_OPTIONS} "${TORCH}"

ARG EXTRAS=serve,dicom
COPY . /usr/src/vista3d
RUN pip install --no-cache-dir ${PIP_OPTIONS} "/usr/src/vista3d[${EXTRAS}]" \
    && useradd --create-home --uid 10001 vista3d \
    && install -d -o vista3d -g vista3d -m 700 /weights /data

USER 10001
WORKDIR /data
# /weights also gets the compiled kernels and engines. USER lets PyTorch run under a --user that has no name.
ENV XDG_CACHE_HOME=/weights XDG_DATA_HOME=/data USER=vista3d
VOLUME /weights /data
EXPOSE 8000

# The first start downloads the weights and tunes the kernels before it answers.
HEALTHCHECK --interval=30s --timeout=10s --start-period=15m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/v1/health/live', trust_env=False).raise_for_status()"]
ENTRYPOINT ["vista3d"]
CMD ["serve", "--host", "0.0.0.0"]

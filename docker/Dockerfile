# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t sidegate:cpu .
#   docker build -f docker/Dockerfile --target cuda -t sidegate:cuda .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    SIDEGATE_STORE=/store \
    SIDEGATE_HOST=0.0.0.0
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 sidegate \
    && install -d -o sidegate -g sidegate /cache /store /work
WORKDIR /work
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('SIDEGATE_PORT', 8000))); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["sidegate"]
CMD ["serve"]

FROM base AS wheel
COPY pyproject.toml README.md LICENSE constraints.txt /source/
COPY service /source/service
COPY alignment /source/alignment
RUN pip wheel --no-deps --wheel-dir /source/dist /source

# torch's CUDA build brings its own CUDA libraries. Triton needs a C compiler for its launcher.
FROM base AS cuda
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch==2.13.0
RUN --mount=from=wheel,source=/source,target=/source \
    pip install --constraint /source/constraints.txt /source/dist/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --extra-index-url "$TORCH_INDEX" torch==2.13.0+cpu
RUN --mount=from=wheel,source=/source,target=/source \
    pip install --constraint /source/constraints.txt /source/dist/*.whl
USER 1000

# docker build --target cpu  -t stopline:cpu  .
# docker build --target cuda -t stopline:cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS builder
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON=/opt/stopline/bin/python
RUN pip install --no-cache-dir 'uv>=0.8' && python -m venv --without-pip /opt/stopline
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./

FROM scratch AS source
COPY protos/stopline /protos/stopline
COPY service /service
COPY actors /actors
COPY stopping /stopping
COPY engine /engine

# torch is most of either image, so it is installed in a step that a change to the source does not repeat.
FROM builder AS build-cpu
RUN uv pip install --torch-backend cpu --constraint constraints.txt torch
COPY --from=source / ./
RUN uv pip install --torch-backend cpu --constraint constraints.txt .

# The default torch for Linux brings the CUDA libraries. The node brings the driver.
FROM builder AS build-cuda
RUN uv pip install --constraint constraints.txt torch
COPY --from=source / ./
RUN uv pip install --constraint constraints.txt .

FROM ${BASE} AS runtime
# torch looks its user up by number, so the user must exist.
RUN groupadd --gid 10001 stopline \
 && useradd --uid 10001 --gid 10001 --home-dir /cache --no-create-home --shell /usr/sbin/nologin stopline \
 && install -d -o 10001 -g 10001 /cache
# The server writes under /cache and /tmp, and nowhere else. Triton and CUDA keep their kernels under HOME.
ENV HOME=/cache
ENV XDG_CACHE_HOME=/cache
ENV HF_HOME=/cache/huggingface
ENV HF_HUB_DISABLE_PROGRESS_BARS=1
ENV STOPLINE_HOST=0.0.0.0
ENV STOPLINE_STRICT_HTTP=true
ENV PATH=/opt/stopline/bin:$PATH
WORKDIR /cache
EXPOSE 50051 8000
# No shell in between: SIGTERM must reach the server, which then drains.
ENTRYPOINT ["stopline"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles its launcher with a C compiler when a kernel first runs.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where some clusters mount the driver, without telling the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/stopline /opt/stopline
USER 10001:10001

# Last, so that it is what a build with no target makes.
FROM runtime AS cpu
COPY --from=build-cpu /opt/stopline /opt/stopline
USER 10001:10001

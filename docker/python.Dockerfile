# The Python package with PyTorch, and the example that compose-followers.yaml runs. It is for CPUs.
# From the root of the repository:
#
#   docker build -f docker/python.Dockerfile -t repliq:python .
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS python
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /venv
ENV PATH=/venv/bin:$PATH
WORKDIR /repliq

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    g++ cmake ninja-build python3-dev libopenmpi-dev libspdlog-dev libfmt-dev libhwy-dev rapidjson-dev \
    libcli11-dev libasio-dev libssl-dev libflatbuffers-dev flatbuffers-compiler libzstd-dev
COPY . .
RUN pip wheel --no-cache-dir --wheel-dir /wheels .
# These packages have their ABI's version in their names, which differs between releases.
RUN dpkg-query --show --showformat='${Depends}\n' libopenmpi-dev libspdlog-dev libfmt-dev libhwy-dev libssl-dev libzstd-dev \
    | grep -oE 'lib(openmpi|spdlog|fmt|hwy|ssl|zstd)[0-9][^ ,]*' >/wheels/runtime-packages

FROM python
ARG DEBIAN_FRONTEND=noninteractive
RUN pip install --no-cache-dir numpy torch
COPY --from=build /wheels /wheels
RUN apt-get update && xargs -a /wheels/runtime-packages apt-get install -y --no-install-recommends \
    && rm -rf /var/lib/apt/lists/* && pip install --no-cache-dir /wheels/*.whl \
    && useradd --create-home --uid 10001 repliq && install -d -o repliq -g repliq /state
COPY LICENSE ./
COPY examples/09_followers.py examples/
USER 10001:10001

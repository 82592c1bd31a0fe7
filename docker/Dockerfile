# From the root of the repository:
#
#   docker build -f docker/Dockerfile -t repliq:cpu .
#   docker build -f docker/Dockerfile -t repliq:cuda --build-arg CUDA=ON \
#     --build-arg BASE_IMAGE=nvidia/cuda:13.0.1-runtime-ubuntu24.04 \
#     --build-arg BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04 .
#
# Both images must be of one Debian or Ubuntu release.
ARG BASE_IMAGE=debian:12-slim
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS build
ARG CUDA=OFF
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends \
    g++ cmake ninja-build libopenmpi-dev libspdlog-dev libfmt-dev libhwy-dev rapidjson-dev libcli11-dev \
    libasio-dev libssl-dev libflatbuffers-dev flatbuffers-compiler libzstd-dev
WORKDIR /repliq
COPY CMakeLists.txt CMakePresets.json ./
COPY cmake cmake
COPY include include
COPY src src
COPY launch/run.sh launch/supervise.sh launch/
RUN cmake --preset release -DREPLIQ_TESTS=OFF -DREPLIQ_CUDA=${CUDA} -DREPLIQ_NCCL=${CUDA} \
    && cmake --build build --parallel "$(nproc)" \
    && cmake --install build --strip --prefix /staged
# These packages have their ABI's version in their names, which differs between releases.
RUN dpkg-query --show --showformat='${Depends}\n' libspdlog-dev libfmt-dev libhwy-dev libssl-dev libzstd-dev \
    | grep -oE 'lib(spdlog|fmt|hwy|ssl|zstd)[0-9][^ ,]*' >/runtime-packages

FROM ${BASE_IMAGE}
ARG DEBIAN_FRONTEND=noninteractive
COPY --from=build /runtime-packages /tmp/
# Installing sshd makes host keys, which must go in the same layer.
RUN apt-get update && xargs -a /tmp/runtime-packages apt-get install -y --no-install-recommends \
    openmpi-bin openssh-client openssh-server \
    && rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/* /tmp/runtime-packages
COPY --from=build /staged /usr/local
COPY docker/node.sh /usr/local/bin/repliq-node
COPY docker/sshd_config /etc/ssh/repliq_sshd_config
COPY docker/ssh_config /etc/ssh/ssh_config.d/repliq.conf
RUN ldconfig && useradd --create-home --uid 10001 --shell /bin/bash --password '*' repliq \
    && install -d -o repliq -g repliq -m 700 /home/repliq/.ssh
# Containers may not read each other's memory, and Open MPI's large sends would hang for trying.
ENV OMPI_MCA_btl_vader_single_copy_mechanism=none
USER 10001:10001
WORKDIR /home/repliq
# NVIDIA's images have one that prints a banner to stdout.
ENTRYPOINT []
CMD ["repliq", "doctor"]

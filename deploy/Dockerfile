# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t unstick:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t unstick:cuda .
ARG BASE_IMAGE=debian:12-slim
# Only its toolkit is used, so both variants are built on the distribution that is tested.
# CUDA 12, so that the image runs on drivers from 535.
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS toolkit

FROM ${BASE_IMAGE} AS source
WORKDIR /src
COPY tools/install-packages tools/
RUN tools/install-packages build
COPY . .

FROM source AS cpu-wheel
RUN CMAKE_FLAGS=-DUNSTICK_CUDA=OFF tools/make-wheel /dist

FROM source AS cuda-wheel
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV PATH=/usr/local/cuda/bin:$PATH
# Without nvcc the build would go on, for the CPU alone.
RUN nvcc --version && tools/make-wheel /dist

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libstdc++6 python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/unstick \
 && groupadd --gid 10001 unstick \
 && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/unstick unstick \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/unstick /run/unstick
ENV PATH=/opt/unstick/bin:$PATH \
    UNSTICK_RUNTIME_DIR=/run/unstick \
    UNSTICK_STATE_DIR=/var/lib/unstick
EXPOSE 7316 7317
ENTRYPOINT ["unstick"]
CMD ["serve"]

# The wheel stays in the image, for `COPY --from=unstick:cuda /dist/ /dist/` into yours.
FROM runtime AS cuda
# Every sidecar of a cluster must have the same release of NCCL.
ARG NCCL_PACKAGE=nvidia-nccl-cu12==2.32.7
COPY --from=cuda-wheel /dist/ /dist/
# NCCL looks for these at run time, and without them uses TCP in place of InfiniBand.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir /dist/*.whl "${NCCL_PACKAGE}"
# No NVIDIA_VISIBLE_DEVICES=all, which would show a container the GPUs of others.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM runtime AS cpu
COPY --from=cpu-wheel /dist/ /dist/
RUN pip install --no-cache-dir /dist/*.whl
USER 10001:10001

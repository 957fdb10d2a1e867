# From the repository's root: docker build --file docker/Dockerfile --target api|worker|gpu-worker .

FROM debian:bookworm-slim AS base
RUN --mount=source=docker/install-system,target=/install-system /install-system
ENV PATH=/opt/opblame/bin:$PATH OPBLAME_DATA=/data OPBLAME_TOOLCHAINS=/opt/toolchains OPBLAME_LOG_FORMAT=json
WORKDIR /data

FROM base AS api
RUN --mount=target=/source,rw /source/docker/install api
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
CMD ["opblame", "serve", "--host", "0.0.0.0", "--no-worker"]

FROM base AS worker
# Set this to the index of PyTorch's CPU builds to leave out several GB of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
RUN --mount=target=/source,rw /source/docker/install worker
USER 10001:10001
CMD ["opblame", "worker"]

FROM base AS gpu-worker
# tensorrt or tensorrt-rtx. CUDA's libraries come as wheels, and the driver from NVIDIA's container toolkit.
ARG TENSORRT=tensorrt
RUN --mount=target=/source,rw /source/docker/install gpu-worker "$TENSORRT"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["opblame", "worker"]

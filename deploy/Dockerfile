# From the checkout's root:
#   docker build -f deploy/Dockerfile -t qfleet:0.1.0-cpu .
#   docker build -f deploy/Dockerfile -t qfleet:0.1.0-cuda --build-arg DEVICE=cuda .
# torch's CUDA wheels carry their own libraries, so both start from the same Python.
FROM python:3.11.13-slim-bookworm

# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

ARG DEVICE=cpu
COPY . /opt/qfleet
RUN PIP_NO_CACHE_DIR=1 sh /opt/qfleet/deploy/install.sh "$DEVICE"

# With that file in its home, a Ray head does not ask cloud metadata addresses where it is.
RUN useradd --create-home --uid 1000 qfleet \
    && install -d -o qfleet /runs \
    && echo '{}' >/home/qfleet/ray_bootstrap_config.yaml

# Packets and draws cost less inside their calls than in the object store.
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_max_direct_call_object_size=4000000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/qfleet
CMD ["qfleet", "--help"]

# Covey with its weight_sync example. From the project's root:
#   docker build -f deploy/Dockerfile -t covey .
# For GPU memory, build on an image that has nvcc: --build-arg BASE=nvidia/cuda:TAG-devel-ubuntuNN.NN
# Give `docker run` --init if its command is `covey run` or `covey exec`, which reap no orphans.
#
# This file has not been built with Docker.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
COPY . /covey
RUN /covey/scripts/deb /packages

FROM ${BASE}
RUN --mount=from=build,source=/packages,target=/packages \
    apt-get update && \
    apt-get install -y --no-install-recommends /packages/covey_*.deb ibverbs-providers && \
    rm -rf /var/lib/apt/lists
# By number, since Kubernetes cannot tell that a name is not root's.
USER 1000:1000
WORKDIR /tmp
CMD ["covey", "agent"]

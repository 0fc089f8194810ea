# One image for the operator and the agent. Build it from the repository's root:
#   docker build --file Containerfile --tag fleetprof .
# The stages run from what changes least to what changes most, so a change to the source rebuilds
# only the last layer.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
# BCC is Debian's: the PyPI package of that name is unrelated. The CA bundle is for debuginfod.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates libbpf1 python3 python3-bpfcc \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb

# pip and setuptools get an environment of their own, which stays out of the image.
FROM system AS installer
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/installer \
    && python3 -m venv --without-pip /opt/fleetprof
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# pip compiles the bytecode as it installs. On a read-only root Python could not keep any.
FROM installer AS dependencies
COPY requirements.lock /src/
RUN /opt/installer/bin/pip --python /opt/fleetprof/bin/python install \
        --require-hashes --only-binary :all: --requirement /src/requirements.lock

FROM installer AS application
COPY requirements-dev.lock /src/
RUN sed -n '/^setuptools==/,/# via/p' /src/requirements-dev.lock >/src/backend.lock \
    && /opt/installer/bin/pip install --require-hashes --requirement /src/backend.lock
COPY . /src/
RUN /opt/installer/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheels /src \
    && /opt/installer/bin/pip --python /opt/fleetprof/bin/python install --no-deps /wheels/*.whl

FROM system
COPY --from=dependencies /opt/fleetprof /opt/fleetprof
COPY --from=application /opt/fleetprof /opt/fleetprof
LABEL org.opencontainers.image.title=fleetprof org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/opt/fleetprof/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532
ENTRYPOINT ["fleetprof"]

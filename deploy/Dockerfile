# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t billet .                    the server, and agents for commands
#   docker build -f deploy/Dockerfile -t billet --target python .    the same, with Python for its functions
#   docker build -f deploy/Dockerfile -t billet --target probe .     the same, with grpc_health_probe
ARG PYTHON=3.14

FROM rust:1.100-trixie AS build
RUN apt-get update && apt-get install -y --no-install-recommends tini
WORKDIR /source
COPY . .
RUN cargo build --release --locked \
    && install -D --strip target/release/billet /out/bin/billet \
    && install /usr/bin/tini-static /out/bin/tini \
    && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/certs/ca-certificates.crt

FROM build AS build-python
RUN apt-get install -y --no-install-recommends python3-pip
RUN pip install --break-system-packages --no-compile --target /out/python ./python && rm /out/python/bin/billet

FROM golang:1.26-trixie AS build-probe
RUN CGO_ENABLED=0 GOBIN=/out go install github.com/grpc-ecosystem/grpc-health-probe@v0.4.59

# Clients must have the same minor version of Python. Add the packages that tasks need on top of this image.
FROM python:${PYTHON}-slim-trixie AS python
COPY --from=build /out/bin /usr/local/bin
COPY --from=build-python /out/python /opt/billet
RUN python3 -m compileall -q /opt/billet && install -d -o 65532 -g 65532 /var/lib/billet
ENV HOME=/var/lib/billet PATH=$PATH:/opt/billet/bin PYTHONPATH=/opt/billet BILLET_PYTHON=python3
USER 65532:65532
WORKDIR /var/lib/billet
ENTRYPOINT ["tini", "--", "billet"]

# Not an empty image, since the agent needs a shell and the commands that it runs need a system.
FROM debian:trixie-slim AS plain
COPY --from=build /out/bin /usr/local/bin
COPY --from=build /out/certs /etc/ssl/certs
RUN install -d -o 65532 -g 65532 /var/lib/billet
ENV HOME=/var/lib/billet
USER 65532:65532
WORKDIR /var/lib/billet
# tini reaps what tasks leave behind.
ENTRYPOINT ["tini", "--", "billet"]

FROM plain AS probe
COPY --from=build-probe /out/grpc-health-probe /usr/local/bin/grpc_health_probe

FROM plain

# Build with `make image`, which passes the version in .python-version.
ARG PYTHON_VERSION=3.14
ARG BASE=python:$PYTHON_VERSION-slim-bookworm

FROM $BASE AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY . .
# Only amserve.jit needs Numba, and neither the server nor the CLI imports it.
RUN "python$(cat .python-version)" -m venv /opt/amserve \
    && /opt/amserve/bin/pip install --no-cache-dir --constraint requirements.lock ".[nats]" \
    && /opt/amserve/bin/pip uninstall --yes numba llvmlite pip \
    && find /opt/amserve -type d -name tests -prune -exec rm -r {} +

FROM $BASE
COPY --from=build /opt/amserve /opt/amserve
RUN install -d -o 10001 -g 10001 /data
# The server refuses to start on these addresses until it has an API key or a client authority.
ENV PATH=/opt/amserve/bin:$PATH \
    AMSERVE_DATA=/data \
    AMSERVE_LISTEN=0.0.0.0:50051 \
    AMSERVE_HTTP=0.0.0.0:50080 \
    AMSERVE_METRICS=0.0.0.0:9464 \
    AMSERVE_LOG_FORMAT=json \
    AMSERVE_ADDRESS=localhost:50051
USER 10001:10001
VOLUME /data
EXPOSE 50051 50080 9464
ENTRYPOINT ["amserve"]
CMD ["serve"]

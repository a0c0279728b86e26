# From the repository's root:  docker build -f transformer/Dockerfile -t pixrelay-transformer .
ARG BASE_IMAGE=python:3.12-slim

# Up to "core", both Dockerfiles are the same, so that the images share those layers.
FROM ${BASE_IMAGE} AS base
# The official images ship the standard library uncompiled, and a read-only root can't cache it.
RUN python -m compileall -q -x '/(site-packages|tests?)/' \
      "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && python -m venv --without-pip --system-site-packages /opt/venv \
 && useradd --uid 10001 --user-group --create-home pixrelay
ENV PATH=/opt/venv/bin:$PATH PIXRELAY_HOST=0.0.0.0 PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
EXPOSE 8080 8081

# Dependencies are installed apart from the code, so that a change of code keeps their layers.
FROM base AS core-list
COPY pyproject.toml /src/
RUN python -c "import tomllib; core = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*core['dependencies'], *core['optional-dependencies']['tracing'], sep='\n')" > /core.txt

FROM base AS core
COPY --from=core-list /core.txt /opt/venv/
COPY requirements-lock.txt /opt/venv/lock.txt
# With SOURCE_DATE_EPOCH, bytecode is checked by hash, and not by a time that a layer may round.
RUN SOURCE_DATE_EPOCH=1600000000 python -m pip install -c /opt/venv/lock.txt -r /opt/venv/core.txt

FROM base AS code
COPY . /src
# The build tools are locked too. pip reads the first variable for them, and from 25.3 the second.
RUN export PIP_CONSTRAINT=/src/requirements-lock.txt PIP_BUILD_CONSTRAINT=/src/requirements-lock.txt \
 && SOURCE_DATE_EPOCH=1600000000 python -m pip install --no-deps --root /code /src /src/transformer

# This image also records to buckets, and runs `pixrelay predict` in a Job.
FROM base AS bulk-list
COPY pyproject.toml /src/
RUN python -c "import tomllib; core = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*core['optional-dependencies']['bulk'], sep='\n')" > /bulk.txt

FROM core
COPY --from=bulk-list /bulk.txt /opt/venv/
RUN SOURCE_DATE_EPOCH=1600000000 python -m pip install -c /opt/venv/lock.txt -r /opt/venv/bulk.txt
COPY --from=code /code/opt/venv /opt/venv
USER 10001:10001
ENTRYPOINT ["pixrelay", "transformer"]

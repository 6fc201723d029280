# The image in which `cross` builds, for every target. It links with the same zig as `make dist`.
FROM python:3.11-bookworm
COPY tools/requirements-build.txt /opt/limpet/
RUN pip install --no-cache-dir --requirement /opt/limpet/requirements-build.txt
COPY targets/cargo /opt/limpet/bin/
# `cross` runs as the calling user, who has no home here.
ENV PATH=/opt/limpet/bin:$PATH XDG_CACHE_HOME=/tmp/cache

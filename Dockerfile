# One image for the scheduler, the workers and the client, since they must have the same packages.
FROM python:3.13.7-slim-bookworm

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# The demo extra brings the sample data of docker-compose.yml, and bokeh draws Dask's dashboard.
ARG EXTRAS=all,demo
COPY pyproject.toml README.md LICENSE /src/
COPY pipeline /src/pipeline
RUN pip install "/src[${EXTRAS}]" "bokeh>=3.1" \
    && rm -r /src \
    && useradd --create-home --uid 1000 pca

USER pca
WORKDIR /home/pca
COPY configs configs
COPY scripts/sst_to_zarr.py scripts/
CMD ["pca", "--help"]

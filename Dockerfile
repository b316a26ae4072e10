FROM python:3.12-slim
# Triton compiles a small launcher when it first runs on a GPU.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /src/
RUN pip install --no-cache-dir -r /src/constraints.txt
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[azure,excel,gcs,images,sql,zstd]' \
    && useradd --create-home batchline
USER batchline
WORKDIR /home/batchline
RUN mkdir .cache
ENV NUMBA_CACHE_DIR=/home/batchline/.cache/numba TRITON_CACHE_DIR=/home/batchline/.cache/triton
ENTRYPOINT ["batchline"]
CMD ["worker"]

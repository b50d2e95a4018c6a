# Built from the repository's root. The image has spillway-core and no JAX. The extra `s3` is for exports.
FROM python:3.14-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

COPY constraints.txt ./
COPY core core
COPY spillway spillway
COPY store_server store_server
RUN pip install --constraint constraints.txt "./core[server,s3]"

# A new named volume takes this directory's owner.
RUN useradd --uid 10001 --no-create-home spillway && install --directory --owner spillway /data
USER spillway
VOLUME /data
EXPOSE 8750

ENTRYPOINT ["spillway-store", "serve", "--data", "/data", "--host", "0.0.0.0", "--port", "8750"]

# Built from the repository's root. The image has no JAX. It has obstore, the extra `s3`, for exports.
FROM python:3.12-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

COPY constraints.txt ./
COPY store_server/requirements.txt store_server/
RUN pip install --constraint constraints.txt --requirement store_server/requirements.txt obstore

COPY pyproject.toml README.md ./
COPY store_server store_server
RUN pip install --no-deps .

# A new named volume takes this directory's owner.
RUN useradd --uid 10001 --no-create-home spillway && install --directory --owner spillway /data
USER spillway
VOLUME /data
EXPOSE 8750

ENTRYPOINT ["spillway-store", "serve", "--data", "/data", "--host", "0.0.0.0", "--port", "8750"]

# Built from the repository's root. Pass --build-arg EXTRAS=[cuda] for an NVIDIA GPU.
FROM python:3.12-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
ARG EXTRAS=""
WORKDIR /src

COPY pyproject.toml constraints.txt README.md ./
COPY store_server store_server
COPY trainer trainer
RUN pip install --constraint constraints.txt ".${EXTRAS}"

RUN useradd --uid 10001 --create-home spillway && install --directory --owner spillway /home/spillway/runs
USER spillway
WORKDIR /home/spillway

ENTRYPOINT ["spillway-train"]
CMD ["ppo"]

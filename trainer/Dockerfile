# Built from the repository's root. EXTRAS is pip's, such as [cuda,craftax].
FROM python:3.14-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
ARG EXTRAS=""
WORKDIR /src

COPY pyproject.toml constraints.txt README.md ./
COPY spillway spillway
COPY store_server store_server
COPY trainer trainer
# Craftax is installed apart, without pygame. Only its own game window needs that, and it has no wheel for this Python.
RUN pip install --constraint constraints.txt ".$(echo "$EXTRAS" | sed -E 's/^\[craftax\]|craftax,|,craftax//')"
# Craftax saves its textures inside its own package at their first use, where the user below may not write.
RUN case "$EXTRAS" in *craftax*) \
      pip install --constraint constraints.txt --no-deps craftax imageio || exit; \
      for game in craftax craftax_classic; do \
        JAX_PLATFORMS=cpu python -c "from craftax.$game.constants import load_all_textures; load_all_textures()" || exit; \
      done; \
    esac

RUN useradd --uid 10001 --create-home spillway && install --directory --owner spillway /home/spillway/runs
USER spillway
WORKDIR /home/spillway

ENTRYPOINT ["spillway-train"]
CMD ["ppo"]

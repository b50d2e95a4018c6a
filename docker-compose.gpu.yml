# Gives the trainers an NVIDIA GPU. It needs the NVIDIA Container Toolkit, and driver 580 or later for CUDA 13.
# docker compose -f docker-compose.yml -f docker-compose.gpu.yml run --rm --build trainer ppo --pack
services:
  trainer: &gpu
    build:
      args:
        EXTRAS: "[cuda,craftax]"
    environment:
      JAX_PLATFORMS: cuda,cpu # without a GPU, fail instead of training on the CPU
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  learner: *gpu
  actor: *gpu

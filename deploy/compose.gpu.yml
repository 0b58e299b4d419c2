# Gives the head a GPU. Needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  head:
    build:
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

# The server on one GPU: `VISTA3D_TOKEN=... docker compose up -d`. See docs/deployment.md.
services:
  vista3d:
    build: .
    image: vista3d-trt
    hostname: vista3d # The name under which other services reach it.
    init: true
    restart: unless-stopped
    environment:
      VISTA3D_TOKEN: ${VISTA3D_TOKEN:?Set VISTA3D_TOKEN to a secret of 8 or more characters}
    ports:
      - 127.0.0.1:8000:8000 # For other machines, put a proxy with TLS before it.
    volumes:
      - weights:/weights
      - data:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  weights:
  data:

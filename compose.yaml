# docs/deploying.md has the commands. Both keys come from the environment, or from .env.
name: sidegate

x-cpu: &cpu
  image: sidegate:cpu
  build: { context: ., dockerfile: docker/Dockerfile, target: cpu }

x-server: &server
  environment:
    SIDEGATE_API_KEY: ${SIDEGATE_API_KEY:?Set SIDEGATE_API_KEY to the key that apps will send}
    SIDEGATE_ADMIN_KEY: ${SIDEGATE_ADMIN_KEY:?Set SIDEGATE_ADMIN_KEY to another secret}
    SIDEGATE_PRESET: ${SIDEGATE_PRESET:-small}
    HF_TOKEN:
  ports: ["${SIDEGATE_BIND:-127.0.0.1:8000}:8000"]
  volumes: [store:/store, cache:/cache]
  networks: { default: { aliases: [server] } }
  restart: unless-stopped
  stop_grace_period: 320s # Longer than the server's own wait for running requests.
  init: true

services:
  cpu:
    <<: [*cpu, *server]

  cuda:
    <<: *server
    profiles: [cuda]
    image: sidegate:cuda
    build: { context: ., dockerfile: docker/Dockerfile, target: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  merge:
    <<: *cpu
    profiles: [jobs]
    environment:
      SIDEGATE_BASE: ${SIDEGATE_BASE:-HuggingFaceTB/SmolLM2-360M}
      SIDEGATE_INSTRUCT: ${SIDEGATE_INSTRUCT:-HuggingFaceTB/SmolLM2-360M-Instruct}
      SIDEGATE_FORK:
      SIDEGATE_NAME:
      SIDEGATE_ADMIN_KEY:
      SIDEGATE_URL: http://server:8000
      HF_TOKEN:
    volumes: [cache:/cache, "${SIDEGATE_MODELS:-./models}:/models:ro"]
    healthcheck: { disable: true }
    entrypoint: [sh, -ec]
    command:
      - |
        : "$${SIDEGATE_FORK:?Set it to a hub id or a folder under /models}"
        : "$${SIDEGATE_NAME:?Set it to the name to publish under}"
        sidegate merge --frame base --out merged
        sidegate publish merged --activate

volumes:
  store:
  cache:

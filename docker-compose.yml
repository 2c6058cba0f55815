# On AMD GPUs:  docker compose up --build
# Without one:  docker compose --profile cpu up --build
# Several GPUs: ARGS="--tensor-parallel-size 2" docker compose up
x-server: &server
  environment:
    - HF_HOME=/data
    - HF_TOKEN
    - VLLM_API_KEY
    - ROCR_VISIBLE_DEVICES
  ports:
    - ${BIND:-127.0.0.1}:${PORT:-8000}:8000
  volumes:
    - data:/data
  # Longer than the 30 seconds that open requests get.
  stop_grace_period: 45s
  init: true
  restart: unless-stopped

services:
  redshard:
    <<: *server
    # The empty name selects it when no profile is given.
    profiles: ["", rocm]
    image: redshard:rocm
    build:
      context: .
      args:
        - GPU_ARCHS
        - MAX_JOBS
    command: ${MODEL:-Qwen/Qwen3-1.7B} ${ARGS:-}
    devices:
      - /dev/kfd:/dev/kfd
      - /dev/dri:/dev/dri
    # The entry point adds the host's render group, whose number it reads from the devices.
    group_add:
      - video
    # The ranks of a sharded model exchange data here.
    shm_size: 16gb

  redshard-cpu:
    <<: *server
    profiles: [cpu]
    image: redshard:cpu
    build:
      context: .
      args:
        DEVICE: cpu
    command: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct} ${ARGS:-}
    networks:
      default:
        aliases: [redshard]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro,z
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    # Anyone who reaches the port may look. Signing in is off, so no password is left at its default.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/redshard.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro,z
    restart: unless-stopped

volumes:
  data:
  prometheus:

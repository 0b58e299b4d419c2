# deploy/make-secrets.sh once, then `docker compose up`. docs/cloud.md has the rest.
name: qfleet

x-qfleet: &qfleet
  pull_policy: build
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true

x-token: &token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/make-secrets.sh first}

x-board: &board
  QFLEET_REDIS: redis://:${REDIS_PASSWORD:?run deploy/make-secrets.sh first}@redis:6379/0

x-checks: &checks
  interval: 10s
  timeout: 10s
  start_period: 60s

services:
  head:
    <<: *qfleet
    # The head has no CPUs for actors, so they go to the workers. It keeps the learner and the replay.
    command:
      - sh
      - -c
      - >-
        ray start --head --port=6380 --dashboard-host=0.0.0.0 --dashboard-port=8265
        --num-cpus=${HEAD_CPUS:-0} --resources='{"qfleet_home": 1}'
        --object-store-memory=1000000000
        && exec qfleet train ${TRAIN:-cartpole stop.score=null stop.env_steps=null stop.seconds=3600}
        actors.count=${ACTORS:-2} metrics.host=0.0.0.0 --address=head:6380 --out=/runs/${RUN:-demo}
    environment:
      <<: [*token, *board]
    ports:
      - 127.0.0.1:8265:8265
    volumes:
      - runs:/runs
    shm_size: 2gb
    stop_grace_period: 2m # for the last checkpoint
    restart: on-failure:3 # the same command resumes
    depends_on:
      redis:
        condition: service_healthy
    healthcheck:
      <<: *checks
      test: [CMD, ray, health-check, --address=head:6380]

  worker:
    <<: *qfleet
    command:
      - ray
      - start
      - --block
      - --address=head:6380
      - --dashboard-agent-listen-port=52365
      - --num-cpus=${WORKER_CPUS:-1}
      - --object-store-memory=500000000
    environment: *token
    scale: 2
    shm_size: 1gb
    restart: on-failure:3
    depends_on:
      head:
        condition: service_healthy
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:52365/api/local_raylet_healthz"]

  redis:
    image: redis:7.4.2-alpine
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --dir
      - /data
      - --requirepass
      - ${REDIS_PASSWORD:?run deploy/make-secrets.sh first}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    restart: unless-stopped
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep PONG]

  discovery:
    <<: *qfleet
    command: [qfleet, discover, --host=0.0.0.0, --port=9465]
    environment: *board
    restart: unless-stopped
    depends_on:
      redis:
        condition: service_healthy
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:9465/"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped
    depends_on:
      discovery:
        condition: service_healthy
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/make-secrets.sh first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/learning.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped
    depends_on:
      - prometheus
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

volumes:
  runs:
  redis:
  prometheus:
  grafana:

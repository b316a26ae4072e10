# The passwords are for one machine, where every port is on loopback. Set your own before opening any.
name: batchline

x-batchline: &batchline
  image: batchline
  pull_policy: never  # `migrate` builds it. Two services that build one tag can fail.
  environment: &settings
    BATCHLINE_DATABASE_URL: postgresql://batchline:${POSTGRES_PASSWORD:-batchline}@postgres:5432/batchline
    BATCHLINE_BROKER_URL: redis://redis:6379/0
    BATCHLINE_STORE_URL: s3://batchline/store
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_ACCESS_KEY_ID: batchline
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-batchline}
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    HF_HUB_DISABLE_TELEMETRY: "1"
    HF_TOKEN: ${HF_TOKEN:-}

x-daemon: &daemon
  <<: *batchline
  init: true
  restart: unless-stopped
  stop_grace_period: 15s
  volumes: ["models:/home/batchline/.cache"]
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

x-worker: &worker
  <<: *daemon
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import socket, sys; from batchline.jobs import Client;
        sys.exit(not any(w["alive"] and w["id"].startswith(socket.gethostname()) for w in Client().workers()))
    interval: 30s
    timeout: 20s
    start_period: 30s

x-often: &often
  interval: 2s
  timeout: 5s
  retries: 30

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: batchline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-batchline}
      POSTGRES_DB: batchline
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, batchline]

  redis:
    image: redis:8
    restart: unless-stopped
    # It holds only wake-up calls, so nothing of it needs to be kept.
    command: [redis-server, --port, "6379", --save, ""]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -h, 127.0.0.1, -p, "6379", ping]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only S3 listens beyond the container: the filer would serve objects without keys.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.peers=none
      - -master.electionTimeout=500ms  # or a restart waits 15 s for an election with one voter
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -filer
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.iam=false
    environment:
      AWS_ACCESS_KEY_ID: batchline
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-batchline}
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  migrate:
    <<: *batchline
    build: .
    command: [db, upgrade]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }

  serve:
    <<: *daemon
    # Docker forwards a port to the container's own address, not to its loopback, and there `serve` needs a key.
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      # It has no default, since a web page can make a browser call this port, and only the key keeps that out.
      BATCHLINE_API_KEY: ${BATCHLINE_API_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, sys; server = http.client.HTTPConnection("127.0.0.1", 8000);
          server.request("GET", "/healthz"); sys.exit(server.getresponse().status != 200)
      interval: 10s
      timeout: 10s
      start_period: 30s

  worker:
    <<: *worker
    command: [worker, --device, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    shm_size: 2gb  # for NCCL
    command: [worker, --queue, gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  postgres:
  s3:
  models:

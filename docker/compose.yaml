# The API, PostgreSQL, an S3 server and workers on one machine. See docs/how-to/deploy-the-service.md.

x-unprivileged: &unprivileged
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: opblame
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in docker/.env}

x-store: &store
  <<: *s3-keys
  OPBLAME_DATABASE_URL: postgresql://opblame@postgres/opblame
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
  OPBLAME_SECRET_KEY: ${OPBLAME_SECRET_KEY:?set it in docker/.env}
  OPBLAME_FILES_URL: s3://opblame
  AWS_ENDPOINT_URL: http://s3:8333
  OPBLAME_PUBLIC_URL: # These two are passed on if they are set.
  OPBLAME_PRIVATE_NETWORKS:

x-worker: &worker
  <<: *unprivileged
  environment: *store
  init: true
  stop_grace_period: 11m # Longer than OPBLAME_DRAIN_SECONDS.
  depends_on:
    api: { condition: service_healthy }

services:
  api:
    <<: *unprivileged
    build: { context: .., dockerfile: docker/Dockerfile, target: api }
    environment:
      <<: *store
      OPBLAME_TOKEN: ${OPBLAME_TOKEN:?set it in docker/.env}
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 30s
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }

  worker:
    <<: *worker
    build: { context: .., dockerfile: docker/Dockerfile, target: worker }

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: { context: .., dockerfile: docker/Dockerfile, target: gpu-worker }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  postgres:
    <<: *unprivileged
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: opblame
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=opblame]
      interval: 5s
      start_period: 1m

  s3:
    <<: *unprivileged
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    entrypoint: [weed]
    # Only the S3 port checks keys, so the others stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["files:/data"]
    healthcheck: # Healthy once the bucket exists, which it makes if need be.
      test:
        - CMD-SHELL
        - >-
          run() { echo "$$1" | weed shell -master=127.0.0.1:9333; };
          run s3.bucket.list | grep -qw opblame || { run "s3.bucket.create -name opblame"; exit 1; }
      interval: 10s
      start_period: 1m

volumes:
  database:
  files:

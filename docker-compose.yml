services:
  store:
    build:
      context: .
      dockerfile: store_server/Dockerfile
    # Safe only while the port below stays on loopback: a published port bypasses the host's firewall.
    # Before you widen it, set SPILLWAY_TOKEN and remove this flag.
    command: ["--allow-no-token"]
    ports:
      - "127.0.0.1:${SPILLWAY_PORT:-8750}:8750"
    environment:
      SPILLWAY_TOKEN: ${SPILLWAY_TOKEN:-}
      SPILLWAY_READ_TOKEN: ${SPILLWAY_READ_TOKEN:-}
    volumes:
      - data:/data
    healthcheck: # in Python, because slim images have no curl
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8750); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)
      interval: 5s
      timeout: 3s
      start_period: 30s
    restart: unless-stopped

  # docker compose run --rm trainer ppo --env CartPole-v1
  trainer: &trainer
    profiles: [trainer]
    build:
      context: .
      dockerfile: trainer/Dockerfile
    environment:
      SPILLWAY_URL: http://store:8750
      SPILLWAY_TOKEN: ${SPILLWAY_TOKEN:-}
    volumes:
      - runs:/home/spillway/runs
    depends_on:
      store:
        condition: service_healthy

  # docker compose --profile actors up --scale actor=4
  # A restarted learner resumes. Set SPILLWAY_RUN to a new name for a new run.
  learner:
    <<: *trainer
    profiles: [actors]
    command:
      - learner
      - --env=${SPILLWAY_ENV:-CartPole-v1}
      - --dataset=${SPILLWAY_RUN:-actors}
      - --out=runs/${SPILLWAY_RUN:-actors}
      - --resume

  actor:
    <<: *trainer
    profiles: [actors]
    command: [actor, "--dataset=${SPILLWAY_RUN:-actors}"]
    deploy:
      replicas: 2

volumes:
  data:
  runs:

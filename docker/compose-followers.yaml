# One trainer, and servers that generate text from its newest weights. FILE holds the token, such as
# the output of `openssl rand -hex 32`, and user 10001 must be able to read it.
#
#   export TOKEN_FILE=FILE
#   docker compose -f docker/compose-followers.yaml up --build --detach
#   docker compose -f docker/compose-followers.yaml up --detach --scale server=8
#   docker compose -f docker/compose-followers.yaml kill trainer
#   docker compose -f docker/compose-followers.yaml logs --follow
x-process: &process
  build:
    context: ..
    dockerfile: docker/python.Dockerfile
  init: true
  cap_drop: [ALL]
  restart: on-failure
  secrets: [token]
  environment:
    REPLIQ_TOKEN_FILE: /run/secrets/token
    OMP_NUM_THREADS: "1"

services:
  # Only the Compose network reaches its port.
  trainer:
    <<: *process
    command: [python, examples/09_followers.py, train, "0.0.0.0:7000", --checkpoint, /state/model.safetensors]
    volumes: ["state:/state"]

  server:
    <<: *process
    command: [python, examples/09_followers.py, generate, "trainer:7000"]
    deploy:
      replicas: 3

volumes:
  state:

secrets:
  token:
    file: ${TOKEN_FILE:?set TOKEN_FILE to the absolute path of a file with a secret}

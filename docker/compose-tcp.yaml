# A job of two containers that meet over TCP, with no ssh and no mpirun. FOLDER holds a checkpoint,
# and FILE the token, such as the output of `openssl rand -hex 32`. User 10001 must be able to read both.
#
#   export CHECKPOINT=FOLDER TOKEN_FILE=FILE  # And IMAGE, unless that is repliq:cpu.
#   docker compose -f docker/compose-tcp.yaml up
x-rank: &rank
  image: ${IMAGE:-repliq:cpu}
  init: true
  cap_drop: [ALL]
  secrets: [token]
  command: [repliq, replicate, /checkpoint]

x-job: &job
  REPLIQ_RENDEZVOUS: rank0:7000
  REPLIQ_TOKEN_FILE: /run/secrets/token
  WORLD_SIZE: "2"

services:
  rank0:
    <<: *rank
    environment: { <<: *job, RANK: "0" }
    # Only rank 0 reads the checkpoint.
    volumes:
      - ${CHECKPOINT:?set CHECKPOINT to the absolute path of a folder}:/checkpoint:ro

  rank1:
    <<: *rank
    environment: { <<: *job, RANK: "1" }

secrets:
  token:
    file: ${TOKEN_FILE:?set TOKEN_FILE to the absolute path of a file with a secret}

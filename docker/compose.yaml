# A job of two nodes, with two ranks on each. FOLDER holds a checkpoint that all users may read.
#
#   export CHECKPOINT=FOLDER  # And IMAGE, unless that is repliq:cpu.
#   docker compose -f docker/compose.yaml run --rm host1
#   docker compose -f docker/compose.yaml down --volumes
x-node: &node
  image: ${IMAGE:-repliq:cpu}
  init: true
  shm_size: 1g
  ulimits:
    memlock: -1
  cap_drop: [ALL]

services:
  host1:
    <<: *node
    hostname: host1
    depends_on:
      host2:
        condition: service_healthy
    # Only rank 0 reads the checkpoint.
    volumes:
      - keys:/home/repliq/.ssh:ro
      - ${CHECKPOINT:?set CHECKPOINT to the absolute path of a folder}:/checkpoint:ro
    command:
      - bash
      - -c
      - repliq-run --hostfile <(printf '%s\n' host1 host2) --ranks-per-node 2 repliq replicate /checkpoint

  host2:
    <<: *node
    hostname: host2
    volumes:
      - keys:/home/repliq/.ssh
    command: [repliq-node]
    healthcheck:
      test: [CMD, ssh, localhost, "true"]
      interval: 2s

# The key is made when host2 first starts, and goes with the volume.
volumes:
  keys: {}

# A server and its workers, as one MPI job. Each `up` trains once, into a new folder under runs/ beside this file.
#
#   PSGD_ARGS="digits --epochs 5" docker compose up --scale worker=6
#
# train.sh uses this file too, and adds the mounts that its arguments need. docs/clusters.md lists the variables.

name: psgd

x-node: &node
  image: ${PSGD_IMAGE:-psgd}
  user: ${PSGD_USER:-65534:65534}
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/psgd/tmp:exec,mode=1777"]
  shm_size: 1gb # for MPI and for data loaders; Docker's default is 64 MB
  networks: [mpi]
  working_dir: /psgd
  environment:
    OMP_NUM_THREADS: # the caller's, if any
    PYTHONHASHSEED: ${PYTHONHASHSEED:-0}
    # Under --servers per-host two ranks share a container, where neither may read the other's memory as MPICH would.
    MPIR_CVAR_CH4_CMA_ENABLE: 0

x-inputs: &inputs
  type: bind
  source: ${PSGD_INPUTS:-/dev/null} # a mount cannot be left out
  target: ${PSGD_INPUTS:-/psgd/no-inputs}
  read_only: true
  bind: {create_host_path: false}

services:
  server:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${PSGD_BASE:-python:3.15-slim-bookworm}
        WHEELS: ${PSGD_WHEELS:-docker/wheels}
    # Compose cannot tell who called it. So node.py first becomes the owner of runs/, which clears these
    # capabilities. Docker's init needs KILL to pass a signal on to that user.
    user: ${PSGD_USER:-0:0}
    cap_add: [SETUID, SETGID, KILL]
    entrypoint: [python, /psgd/node.py, server]
    command: ${PSGD_ARGS:-digits}
    volumes:
      - meeting:/psgd/meeting
      - *inputs
      - {type: bind, source: "${PSGD_RUNS:-./runs}", target: /psgd/runs, bind: {create_host_path: false}}
    depends_on: [worker] # it counts the workers that are running when it starts
    stop_grace_period: 60s # to save the weights

  worker:
    <<: *node
    entrypoint: [python, /psgd/node.py, worker]
    volumes:
      - meeting:/psgd/meeting
      - *inputs
    deploy:
      replicas: ${PSGD_WORKERS:-4}

networks:
  # mpiexec's control port asks for no password, so nothing is published and nothing is routed.
  mpi:
    internal: true

volumes:
  meeting:

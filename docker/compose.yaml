# A server and PSGD_WORKERS workers, as one MPI job. train.sh starts them, and adds the mounts that a run needs.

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
  volumes: ["meeting:/psgd/meeting"]
  environment:
    PSGD_WORKERS: ${PSGD_WORKERS:-4}
    OMP_NUM_THREADS: # the caller's, if any

services:
  server:
    <<: *node
    entrypoint: [python, /psgd/node.py, server]
    command: [digits]
    depends_on: [worker]
    stop_grace_period: 60s # to save the weights

  worker:
    <<: *node
    entrypoint: [python, /psgd/node.py, worker]
    deploy:
      replicas: ${PSGD_WORKERS:-4}

networks:
  # mpiexec's control port asks for no password, so nothing is published and nothing is routed.
  mpi:
    internal: true

volumes:
  meeting:

# For Kubeflow's MPI Operator, which makes the job's key and hostfile. Push the CUDA image to your
# registry, and name a claim that holds the checkpoint. Without an RDMA device and the right to
# lock memory, NCCL falls back to sockets; `repliq doctor` says whether a worker lacks either.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: repliq-replicate
spec:
  slotsPerWorker: 8 # One rank for each GPU.
  sshAuthMountPath: /home/repliq/.ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 2
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          securityContext:
            runAsNonRoot: true
          containers:
            - name: launcher
              image: repliq:cuda
              command: [repliq-run, --hostfile, /etc/mpi/hostfile, repliq, replicate, /checkpoint]
              env:
                - { name: REPLIQ_TIMEOUT, value: 5min }
                - { name: NCCL_DEBUG, value: WARN }
    Worker:
      replicas: 2
      template:
        spec:
          securityContext:
            runAsNonRoot: true
          containers:
            - name: worker
              image: repliq:cuda
              command: [repliq-node]
              readinessProbe:
                tcpSocket: { port: 2222 }
              resources:
                limits:
                  nvidia.com/gpu: 8
                  # The name is the one that your RDMA device plugin offers, such as
                  # vpc.amazonaws.com/efa. Leave it out on a cluster that has none.
                  rdma/rdma_shared_device_a: 1
              securityContext:
                capabilities:
                  # A user other than root gets no use of this, so the nodes' container runtime
                  # needs LimitMEMLOCK=infinity too.
                  add: [IPC_LOCK]
              volumeMounts:
                - { name: shm, mountPath: /dev/shm }
                - { name: checkpoint, mountPath: /checkpoint, readOnly: true }
          volumes:
            # For NCCL and MPI. repliq's own shared memory does not lie there.
            - name: shm
              emptyDir: { medium: Memory, sizeLimit: 2Gi }
            - name: checkpoint
              persistentVolumeClaim: { claimName: checkpoint }

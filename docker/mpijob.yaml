# For Kubeflow's MPI Operator, which makes the job's key and hostfile. Push the CUDA image to your
# registry, and name a claim that holds the checkpoint.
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
              volumeMounts:
                - { name: shm, mountPath: /dev/shm }
                - { name: checkpoint, mountPath: /checkpoint, readOnly: true }
          volumes:
            # For NCCL and MPI. repliq's own shared memory does not lie there.
            - name: shm
              emptyDir: { medium: Memory, sizeLimit: 2Gi }
            - name: checkpoint
              persistentVolumeClaim: { claimName: checkpoint }

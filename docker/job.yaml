# A Kubernetes Job whose pods meet over TCP, with no operator and no ssh. Push the CUDA image to your
# registry, name a claim that holds the checkpoint, and make the token:
#
#   openssl rand -hex 32 | kubectl create secret generic repliq-token --from-file=token=/dev/stdin
#
# mpijob.yaml shows what NCCL needs to use RDMA.
apiVersion: v1
kind: Service
metadata:
  name: repliq
spec:
  # It gives each pod a name, and has no address of its own.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: replicate
---
apiVersion: batch/v1
kind: Job
metadata:
  name: replicate
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: repliq
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
      containers:
        - name: rank
          image: repliq:cuda
          command: [repliq, replicate, /checkpoint]
          env:
            - { name: REPLIQ_RENDEZVOUS, value: "replicate-0.repliq:7000" }
            - { name: REPLIQ_TOKEN_FILE, value: /run/secrets/repliq/token }
            - { name: WORLD_SIZE, value: "2" }
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8 # One rank drives all of its pod's.
          volumeMounts:
            - { name: token, mountPath: /run/secrets/repliq, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
            - { name: checkpoint, mountPath: /checkpoint, readOnly: true }
      volumes:
        - name: token
          secret: { secretName: repliq-token }
        # For NCCL. repliq's own shared memory does not lie there.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
        - name: checkpoint
          persistentVolumeClaim: { claimName: checkpoint }

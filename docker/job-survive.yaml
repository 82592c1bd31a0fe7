# A Kubernetes Job that trains on while its pods die and are replaced. Each pod is one rank with one
# GPU, and train.py uses repliq.torch.steps. Name your image, and make the token as job.yaml says.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # It gives each pod a name, and has no address of its own.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Every restart of any pod counts.
  backoffLimit: 1000
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      containers:
        - name: rank
          image: your-training-image
          command: [python, train.py]
          env:
            - { name: REPLIQ_SURVIVE, value: "1" }
            # A replacement finds the job while either of these two pods runs.
            - { name: REPLIQ_RENDEZVOUS, value: "train-0.train:7000,train-1.train:7000" }
            - { name: REPLIQ_TOKEN_FILE, value: /run/secrets/repliq/token }
            - { name: WORLD_SIZE, value: "4" }
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: token, mountPath: /run/secrets/repliq, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: token
          secret: { secretName: repliq-token }
        # For NCCL. repliq's own shared memory does not lie there.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 2Gi }

# Three hosts as an indexed Job. Every pod runs an agent, and pod 0 also runs the controller.
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic covey --from-file=secret=/dev/stdin
#   kubectl apply -f deploy/job.yaml
#
# An API server that enforces the `restricted` Pod Security policy admits its pods
# (scripts/check-kubernetes), but they have not run on a cluster.
apiVersion: v1
kind: Service
metadata:
  name: covey
spec:
  clusterIP: None # only gives the pods their names: covey-0.covey and so on
  publishNotReadyAddresses: true
  selector:
    job-name: covey
---
apiVersion: batch/v1
kind: Job
metadata:
  name: covey
spec:
  completionMode: Indexed
  completions: 3 # with parallelism, and the range after --agents
  parallelism: 3
  backoffLimit: 0
  template:
    spec:
      subdomain: covey
      restartPolicy: Never
      automountServiceAccountToken: false
      # Twice COVEY_STOP_TIMEOUT and more: the controller's signal hook has that long, and then the
      # ranks. An eviction of pod 0 stops the job; of another pod, that pod's ranks.
      terminationGracePeriodSeconds: 120
      shareProcessNamespace: true # so that the pod's own first process reaps orphans
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000 # the secret file's group
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: covey
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL] # without IPC_LOCK, RDMA needs nodes whose containers have `ulimit -l unlimited`
          image: covey # where you pushed deploy/Dockerfile's image, with your program added
          command: [sh, -c]
          args:
            - |
              [ "$JOB_COMPLETION_INDEX" = 0 ] || exec covey agent --once --no-drain --advertise "$POD_IP"
              covey agent --once --no-drain --advertise "$POD_IP" &
              exec covey run --agents 'covey-[0-2].covey' covey-weight-sync --trainers 3 --generators 3
          env:
            - name: COVEY_SECRET_FILE
              value: /etc/covey/secret
            - name: COVEY_START_TIMEOUT # the other pods may still be pulling their image
              value: 10m
            - name: COVEY_STOP_TIMEOUT # how long ranks may take to save
              value: 45s
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          # For GPUs and RDMA, ask for them as your cluster's device plugins name them:
          # resources:
          #   limits:
          #     nvidia.com/gpu: 8
          volumeMounts:
            - name: secret
              mountPath: /etc/covey
              readOnly: true
      volumes:
        - name: secret
          secret:
            secretName: covey
            defaultMode: 0440 # Covey refuses a secret file that every user can read

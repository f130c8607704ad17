# Three hosts as an indexed Job. Every pod runs an agent, and pod 0 also runs the controller.
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic covey --from-file=secret=/dev/stdin
#   kubectl apply -f deploy/job.yaml
#
# This file has not run on a Kubernetes cluster.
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
      terminationGracePeriodSeconds: 60 # how long an agent may drain
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: covey
          image: covey # where you pushed deploy/Dockerfile's image, with your program added
          command: [sh, -c]
          args:
            - |
              [ "$JOB_COMPLETION_INDEX" = 0 ] || exec covey agent --once --advertise "$POD_IP"
              covey agent --once --advertise "$POD_IP" &
              exec covey run --agents 'covey-[0-2].covey' covey-weight-sync --trainers 3 --generators 3
          env:
            - name: COVEY_SECRET_FILE
              value: /etc/covey/secret
            - name: COVEY_START_TIMEOUT # the other pods may still be pulling their image
              value: 10m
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
            defaultMode: 0440

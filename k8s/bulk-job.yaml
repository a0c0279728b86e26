# Runs a model over a bucket of photos, in three pods that each take a third of them. Set the two
# places and the URL, then: kubectl apply -f k8s/bulk-job.yaml
# A pod that is stopped is replaced, and the new one goes on where it left off.
apiVersion: batch/v1
kind: Job
metadata:
  name: pixrelay-bulk
spec:
  completionMode: Indexed
  completions: 3 # as in --shard
  parallelism: 3
  backoffLimitPerIndex: 20 # with backoffLimit, each failure would double the wait of every shard
  podReplacementPolicy: Failed # so that no two pods work on one shard
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: predict
          image: pixrelay-transformer:0.3.0
          command: [pixrelay, predict]
          args:
            - s3://photos/
            - --output=s3://results/run/
            - --url=http://pixrelay-transformer:8080
            - --shard=$(SHARD)/3
          env:
            - name: SHARD
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          envFrom:
            - secretRef: {name: storage} # the bucket's variables, and PIXRELAY_API_KEY if there is a key
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]

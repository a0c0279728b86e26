---
# Source: pixrelay/templates/pdb.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pixrelay-transformer
  labels:
    app.kubernetes.io/component: transformer
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pixrelay
      app.kubernetes.io/instance: "pixrelay"
      app.kubernetes.io/component: transformer
---
# Source: pixrelay/templates/pdb.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pixrelay-predictor
  labels:
    app.kubernetes.io/component: predictor
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pixrelay
      app.kubernetes.io/instance: "pixrelay"
      app.kubernetes.io/component: predictor
---
# Source: pixrelay/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: pixrelay-transformer-c5d5dd0
  labels:
    app.kubernetes.io/component: transformer
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
data: {"PREDICTOR_PROTOCOL":"grpc-v2"}
---
# Source: pixrelay/templates/service-headless.yaml
# Lists every predictor pod, so that a transformer can spread its requests and check each one's
# health itself. Through a ClusterIP, a long-lived connection would stay with one pod.
apiVersion: v1
kind: Service
metadata:
  name: pixrelay-predictor-headless
  labels:
    app.kubernetes.io/component: predictor-headless
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/instance: "pixrelay"
    app.kubernetes.io/component: predictor
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc}
---
# Source: pixrelay/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: pixrelay-transformer
  labels:
    app.kubernetes.io/component: transformer
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/instance: "pixrelay"
    app.kubernetes.io/component: transformer
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc}
---
# Source: pixrelay/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: pixrelay-predictor
  labels:
    app.kubernetes.io/component: predictor
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/instance: "pixrelay"
    app.kubernetes.io/component: predictor
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc}
---
# Source: pixrelay/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pixrelay-transformer
  labels:
    app.kubernetes.io/component: transformer
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 1
  minReadySeconds: 0
  progressDeadlineSeconds: 660
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pixrelay
      app.kubernetes.io/instance: "pixrelay"
      app.kubernetes.io/component: transformer
  template:
    metadata:
      labels:
        app.kubernetes.io/component: transformer
        app.kubernetes.io/instance: pixrelay
        app.kubernetes.io/name: pixrelay
        app.kubernetes.io/version: 0.3.0
    spec:
      # A Service's own variables, such as PIXRELAY_PREDICTOR_PORT, would read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 70
      containers:
        - name: transformer
          image: "pixrelay-transformer:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: HOME
              value: /tmp
            - name: PIXRELAY_DRAIN_DELAY
              value: "5"
            - name: PIXRELAY_REQUEST_TIMEOUT
              value: "60"
            - name: PREDICTOR_GRPC_HOST
              value: pixrelay-predictor-headless:8081
            - name: PREDICTOR_HOST
              value: pixrelay-predictor-headless:8080
          envFrom:
            - configMapRef:
                name: pixrelay-transformer-c5d5dd0
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: HTTP}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            # Stays ready without a predictor, so that callers get a 503 and not a refused connection.
            httpGet: {path: "/v2/health/ready?strict=false", port: http, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              cpu: 2
              memory: 2Gi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
# Source: pixrelay/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pixrelay-predictor
  labels:
    app.kubernetes.io/component: predictor
    app.kubernetes.io/instance: pixrelay
    app.kubernetes.io/name: pixrelay
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 1
  minReadySeconds: 30
  progressDeadlineSeconds: 1230
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pixrelay
      app.kubernetes.io/instance: "pixrelay"
      app.kubernetes.io/component: predictor
  template:
    metadata:
      labels:
        app.kubernetes.io/component: predictor
        app.kubernetes.io/instance: pixrelay
        app.kubernetes.io/name: pixrelay
        app.kubernetes.io/version: 0.3.0
    spec:
      # A Service's own variables, such as PIXRELAY_PREDICTOR_PORT, would read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 70
      containers:
        - name: predictor
          image: "pixrelay-predictor:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: HOME
              value: /tmp
            - name: PIXRELAY_DRAIN_DELAY
              value: "5"
            - name: PIXRELAY_REQUEST_TIMEOUT
              value: "60"
            - name: XDG_CACHE_HOME
              value: /cache
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: HTTP}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              cpu: 4
              memory: 4Gi
            requests:
              cpu: 350m
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: cache
          emptyDir: {}

# llava-trt serve on Kubernetes 1.30 or later: one engine and one GPU per pod, scaled on the length of the queue.
# docs/cluster.md lists what must exist first: the image, the engine's volume, the key and a metrics adapter.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llava-trt
spec:
  # No `replicas`: the autoscaler owns the count, and applying this file again must not reset it.
  selector:
    matchLabels: {app: llava-trt}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}  # An update needs one spare GPU.
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: {app: llava-trt}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90  # The pause before stopping, the drain, and time to release the GPU.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: llava-trt:0.2.0  # Built from the Dockerfile. Put your registry in front.
          args: [serve, /engines/llava, --served-model-name, llava, --host, 0.0.0.0, --port, "8000", --drain-timeout, "60"]
          env:
            - name: LLAVA_TRT_API_KEY
              valueFrom:
                secretKeyRef: {name: llava-trt, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port opens once the engine has loaded and passed its self-check. This allows 15 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          # A full queue is still ready: it answers 429, and taking the pod away would only fill the others.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # /health still answers when the engine has stopped, and one that is not back in 5 minutes needs a restart.
          livenessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # SIGTERM closes the port, so the Service must stop sending first.
          volumeMounts:
            - {name: engines, mountPath: /engines, readOnly: true}
            - {name: cache, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: engines
          persistentVolumeClaim: {claimName: llava-trt-engines, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: llava-trt
spec:
  selector: {app: llava-trt}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: llava-trt
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: llava-trt}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: llava_trt_replies_waiting}
        target: {type: AverageValue, averageValue: "4"}  # Half a batch. Requests are refused from 64.
  behavior:
    # A pod takes minutes to load, and the queue stays long meanwhile, so the count moves in small steps.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:
        - {type: Pods, value: 2, periodSeconds: 180}
    # A queue is also empty when there are just enough pods.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llava-trt
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: llava-trt}

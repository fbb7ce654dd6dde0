# Servers for the bundle in the folder `swin` of the volume claim `swin-bundles`, which every node must be able to read.
# Replace YOUR_REGISTRY with where you pushed the image of the Dockerfile beside this file.
apiVersion: apps/v1
kind: Deployment
metadata: { name: swin }
spec:
  selector: { matchLabels: { app: swin } }
  strategy: { rollingUpdate: { maxUnavailable: 0 } }
  template:
    metadata:
      labels: { app: swin }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      # Enough for the pause below, a slow upload, and the work.
      terminationGracePeriodSeconds: 120
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: swin } }
      containers:
        - name: server
          image: YOUR_REGISTRY/swin-deploy-server
          args: [/bundles/swin]
          ports: [{ name: http, containerPort: 8000 }]
          # The server takes its number of threads from the CPU limit.
          resources:
            requests: { cpu: "4", memory: 4Gi }
            limits: { cpu: "4", memory: 4Gi }
          readinessProbe: { httpGet: { path: /v2/health/ready, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /v2/health/live, port: http }, failureThreshold: 6, timeoutSeconds: 5 }
          # A pod gets requests for a moment after it is told to stop.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: bundles, mountPath: /bundles, readOnly: true }]
      volumes:
        - { name: bundles, persistentVolumeClaim: { claimName: swin-bundles, readOnly: true } }
---
apiVersion: v1
kind: Service
metadata: { name: swin }
spec:
  selector: { app: swin }
  ports: [{ name: http, port: 8000, targetPort: http }]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: swin }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: swin }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: swin }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: swin } }

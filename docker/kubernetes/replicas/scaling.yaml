apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kiln
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kiln}
  # A job's start is over before any autoscaler acts, so the minimum must carry it.
  minReplicas: 3
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kiln
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kiln}

apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: billet-agent
  namespace: billet
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: billet-agent}
  minReplicas: 1
  maxReplicas: 20
  metrics:
    - type: External
      external:
        metric: {name: billet_cpu_demand}
        # The CPUs of one agent.
        target: {type: AverageValue, averageValue: "2"}

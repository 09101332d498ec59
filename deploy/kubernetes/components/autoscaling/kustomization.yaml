# Scales the agents on the CPUs that are used or wanted. Prometheus must have `deploy/prometheus/rules.yaml`, and an
# adapter such as prometheus-adapter must offer its `billet_cpu_demand` as an external metric.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  - target: {kind: Deployment, name: billet-agent}
    patch: |
      - {op: remove, path: /spec/replicas}

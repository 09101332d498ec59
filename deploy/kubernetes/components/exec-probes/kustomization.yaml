# The same probes through grpc_health_probe, for a kubelet without gRPC probes. It needs the image's `probe` target.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {group: apps, name: billet-(server|agent)}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/startupProbe
        value:
          exec: {command: [grpc_health_probe, -addr=127.0.0.1:7381, -service=liveness]}
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 30
      - op: replace
        path: /spec/template/spec/containers/0/livenessProbe
        value:
          exec: {command: [grpc_health_probe, -addr=127.0.0.1:7381, -service=liveness, -rpc-timeout=4s]}
          timeoutSeconds: 6
      - op: replace
        path: /spec/template/spec/containers/0/readinessProbe
        value:
          exec: {command: [grpc_health_probe, -addr=127.0.0.1:7381, -service=readiness]}
          periodSeconds: 5
          timeoutSeconds: 3

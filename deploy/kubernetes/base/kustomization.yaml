# What `single` and `etcd` share. Apply one of those.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, server.yaml, agent.yaml]

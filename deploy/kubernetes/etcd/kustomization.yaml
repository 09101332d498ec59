# Three servers, on three members of etcd.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: billet
resources: [../base, etcd.yaml]
replicas:
  - {name: billet-server, count: 3}
patches:
  - path: server-patch.yaml
  - target: {kind: StatefulSet, name: billet-server}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--advertise=$(POD).billet-peers.billet.svc:7380"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--etcd=https://billet-etcd-0.billet-etcd.billet.svc:2379"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--etcd=https://billet-etcd-1.billet-etcd.billet.svc:2379"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--etcd=https://billet-etcd-2.billet-etcd.billet.svc:2379"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-ca=/etc/etcd/ca.pem}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-cert=/etc/etcd/client.pem}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-key=/etc/etcd/client.pem}

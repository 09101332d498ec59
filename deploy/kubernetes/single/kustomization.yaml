# One server, with its store on a volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: billet
resources: [../base]
patches:
  - target: {kind: StatefulSet, name: billet-server}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-dir=/var/lib/billet/server}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: store, mountPath: /var/lib/billet}}
      - op: add
        path: /spec/volumeClaimTemplates
        value:
          - metadata: {name: store}
            spec:
              accessModes: [ReadWriteOnce]
              resources: {requests: {storage: 8Gi}}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: billet-server
spec:
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: billet-server}
      containers:
        - name: billet
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts:
            - {name: etcd, mountPath: /etc/etcd, readOnly: true}
      volumes:
        - name: etcd
          secret: {secretName: billet-etcd-client, defaultMode: 0440}

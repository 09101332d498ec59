# It has an authority of its own, so that an agent's certificate cannot reach the store.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: billet-etcd
spec:
  replicas: 3
  serviceName: billet-etcd
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: billet-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: billet-etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: billet-etcd}
      containers:
        - name: etcd
          image: gcr.io/etcd-development/etcd:v3.7.4
          command: [etcd]
          args:
            - --name=$(POD)
            - --data-dir=/var/lib/etcd/data
            # Without this, old values fill the quota, and then no leader can be elected.
            - --auto-compaction-mode=revision
            - --auto-compaction-retention=1000
            - --quota-backend-bytes=8589934592
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD).billet-etcd.billet.svc:2379
            - --initial-advertise-peer-urls=https://$(POD).billet-etcd.billet.svc:2380
            - "--initial-cluster=\
              billet-etcd-0=https://billet-etcd-0.billet-etcd.billet.svc:2380,\
              billet-etcd-1=https://billet-etcd-1.billet-etcd.billet.svc:2380,\
              billet-etcd-2=https://billet-etcd-2.billet-etcd.billet.svc:2380"
            - --client-cert-auth
            - --trusted-ca-file=/etc/etcd/ca.pem
            - --cert-file=/etc/etcd/server.pem
            - --key-file=/etc/etcd/server.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/etc/etcd/ca.pem
            - --peer-cert-file=/etc/etcd/server.pem
            - --peer-key-file=/etc/etcd/server.key
            # A Pod's address does not resolve back to a name in the certificate. The authority is still checked.
            - --peer-skip-client-san-verification
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          livenessProbe:
            tcpSocket: {port: 2380}
            initialDelaySeconds: 60
          readinessProbe:
            httpGet: {port: 2381, path: /health}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/etcd, readOnly: true}
            - {name: data, mountPath: /var/lib/etcd}
      volumes:
        - name: credentials
          secret: {secretName: billet-etcd-server, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: billet-etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: billet-etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: billet-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: billet-etcd}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: billet-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: billet-etcd}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2379}, {port: 2380}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [billet-server, billet-etcd]}
